"""Healthy programs work under the modes in which JAX checks for mistakes, and give the same results."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import jaxrl
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.envs.test_restarts import Settling
from tests.modes.cases import BOX, ENVS, MASKED, RUNS, small, still, task
from tests.training.test_info import AGENT, Coin


@contextlib.contextmanager
def strict_tracing():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_key_reuse(True):
        yield


@contextlib.contextmanager
def all_modes():
    with (
        strict_tracing(),
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.transfer_guard("disallow_explicit"),
        jax.legacy_prng_key("error"),
    ):
        yield


@pytest.mark.parametrize("name", RUNS)
def test_every_loop_traces_strictly(name):
    agent, env = RUNS[name]

    def whole(key):
        return jaxrl.run(agent, env, jaxrl.start(key, agent, env, steps=100), iterations=2)

    with strict_tracing(), jax.debug_key_reuse(name not in ("maml", "alphazero")):  # Keys go through their vmaps.
        jax.eval_shape(whole, jax.random.key(0))


@pytest.mark.parametrize("name", ENVS)
def test_every_task_traces_strictly(name):
    def rollout(keys, env):
        return collect(
            keys[0], env, RandomPolicy(spec=env.spec), Collector(episodes=env.reset(keys[1]), memory=None), 2
        )

    with strict_tracing():
        jax.eval_shape(rollout, jax.random.split(jax.random.key(0)), ENVS[name])


@pytest.mark.parametrize(("platform", "length"), [("cpu", 2), ("gpu", 2), ("gpu", 500)])
def test_costly_resets_trace_strictly(monkeypatch, platform, length):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    env = jaxrl.envs.from_jax(Settling(), num_envs=8)

    def rollout(keys):
        begin = Collector(episodes=env.reset(keys[1]), memory=None)
        return collect(keys[0], env, RandomPolicy(spec=env.spec), begin, length)[1].rewards

    with strict_tracing():
        assert jax.eval_shape(rollout, jax.random.split(jax.random.key(0))).shape == (length, 8)


def test_the_users_own_network_is_still_checked():
    agent = small(jaxrl.DQN, network=nn.Sequential([lambda x: x + jnp.arange(2.0)]))
    with strict_tracing(), pytest.raises(ValueError, match="rank_promotion"):
        jaxrl.train(agent, still(BOX, Discrete(2)), steps=16)


def test_a_run_is_trained_resumed_loaded_and_used_as_without_the_modes(tmp_path):
    agent, env = small(jaxrl.PPO, epochs=1), task("CartPole-v1")
    options = {"steps": 32, "log_every": 8, "eval_every": 16, "eval_episodes": 2}
    usual = jaxrl.train(agent, env, **options)

    def stop(report):
        raise jaxrl.StopTraining

    with all_modes():
        jaxrl.train(agent, env, **options, out=tmp_path, callbacks=[stop])
        result = jaxrl.train(agent, env, **options, out=tmp_path)
        assert jaxrl.load(tmp_path).state.steps == 32
        policy = jaxrl.load_policy(tmp_path)
        assert policy(np.zeros(4)) in (0, 1)
        assert len(jaxrl.evaluate(policy, env, episodes=2).returns) == 2
        jaxrl.export(policy, tmp_path / "exported")
    assert np.isnan(usual.history["episode_return"][0])
    np.testing.assert_equal(result.history, usual.history)


def test_the_pure_loop_gives_0_for_the_mean_of_no_episodes():
    agent, env, key = small(jaxrl.PPO, epochs=1), task("CartPole-v1"), jax.random.key(0)
    with all_modes():
        state, metrics = jaxrl.run(agent, env, jaxrl.start(key, agent, env, steps=8), iterations=1)
        state.check()
    assert (metrics["episodes"], metrics["episode_return"]) == (0, 0)


def test_python_environments_recording_and_offline_training():
    with all_modes():
        env = jaxrl.make("CartPole-v1", backend="gymnasium", num_envs=2, max_episode_steps=9)
        episodes = jaxrl.data.record(None, env, episodes=4)
        assert jaxrl.train(small(jaxrl.DQN), env, steps=24, prefill=episodes[:1], eval_every=24).steps == 24
        assert jaxrl.train_offline(small(jaxrl.MARWIL), episodes, steps=4, validation=0.25).steps == 4


def test_jaxs_checks_of_itself_and_of_leaked_tracers():
    with jax.enable_checks(True), jax.checking_leaks():
        assert jaxrl.train(small(jaxrl.DQN), task("CartPole-v1"), steps=16, eval_every=16).steps == 16


def test_valid_inputs_pass_the_nan_check_of_every_operation():
    with jax.disable_jit(), jax.debug_nans(True):
        assert jaxrl.distributions.Categorical(logits=jnp.zeros(2)).log_prob(jnp.array(1)) == pytest.approx(-np.log(2))


def test_meta_learning():
    agent, env = RUNS["maml"]
    with all_modes():
        result = jaxrl.train(agent.replace(hidden=(), epochs=1), env, steps=32)
        assert jaxrl.adapt(result.agent, result.state.learner, env)(np.zeros(2)).shape == (2,)


def test_info_and_a_curriculum():
    env, options = jaxrl.envs.from_jax(Coin(), num_envs=2), {"log_every": 12, "eval_every": 24, "info_keys": ["cost"]}
    with all_modes():
        result = jaxrl.train(
            AGENT, env, steps=24, curriculum={"price": jaxrl.schedules.Linear(start=1, end=3)}, **options
        )
    assert result.history["info/cost"].tolist() == [3, 6]


def test_rewards_are_compared_and_fitted():
    rewards, env = jaxrl.rewards, task("PointMass-v0")
    with all_modes():
        steps = rewards.rollout_steps(None, env, 16, episodes=2)
        rewards.epic(env.task.dense_reward, env.task.sparse_reward, coverage=steps, gamma=0.9)
        pairs = rewards.synthetic_preferences(jaxrl.data.record(None, env, episodes=2), 4, length=2)
        rewards.fit_preferences(rewards.RewardModel.init(env.spec, hidden=(4,)), pairs, updates=2)


def test_a_sweep_with_action_masks():
    with all_modes():
        result = jaxrl.sweep(small(jaxrl.APPO, epochs=1), still(MASKED, Discrete(3)), steps=16, seeds=2)
        assert result.iqm == 3

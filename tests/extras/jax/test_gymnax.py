"""The real gymnax."""

import gymnax
import jax
import pytest
from gymnax.wrappers import FlattenObservationWrapper

import jaxrl
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests import contract
from tests.helpers import KEY


@pytest.mark.parametrize(("name", "settings"), [("CartPole-v1", {"gravity": 12.0}), ("Pendulum-v1", {"g": 3.0})])
def test_the_contract(name, settings):
    raw, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=13, **settings)

    def step(key, state, action):
        _, state, reward, terminated, _, info = raw.step(key, state, action, params)
        return state, info["final_observation"], reward, terminated

    env = jaxrl.make(name, backend="gymnax", num_envs=2, max_episode_steps=13, **settings)
    contract.check_jax(env, lambda key: raw.reset(key, params)[::-1], step, limit=13, steps=60, tolerance=1e-4)


# The one that is left out downloads its data.
@pytest.mark.parametrize("name", sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}))
def test_every_task_gives_rollouts_that_fit_its_spaces(name):
    env = jaxrl.make(name, backend="gymnax", num_envs=2, max_episode_steps=5)
    _, rollout, _ = jax.eval_shape(
        lambda env: collect(KEY, env, RandomPolicy(spec=env.spec), Collector(episodes=env.reset(KEY), memory=None), 3),
        env,
    )
    assert rollout.next_obs.shape == (3, 2, *env.observation_space.shape)


def test_a_cnn_beats_random_play_on_minatar_breakout():
    config = jaxrl.presets.load("ppo", "Breakout-MinAtar", overrides={"steps": 200_000})
    policy = jaxrl.train(config.agent, config.env, **config.options).policy
    random, trained = (
        jaxrl.evaluate(each, config.env).returns for each in (RandomPolicy(spec=config.env.spec), policy)
    )
    print(random.mean(), trained.mean())
    assert (3, 3, 4, 16) in [leaf.shape for leaf in jax.tree.leaves(policy)]
    assert trained.mean() > 5 * random.mean() > 0


def test_gymnaxs_wrappers_are_refused_since_they_would_have_no_effect():
    with pytest.raises(TypeError, match="wrappers would be passed by"):
        jaxrl.envs.from_gymnax(FlattenObservationWrapper(gymnax.make("Breakout-MinAtar")[0]))


def test_each_step_has_the_tasks_info():
    env = jaxrl.make("CartPole-v1", backend="gymnax")
    (episode,) = jaxrl.data.record(lambda obs: 1, env, episodes=1, info_keys=["discount"])
    assert episode.info["discount"].tolist() == [1] * (len(episode) - 1) + [0]

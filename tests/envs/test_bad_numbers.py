"""NaN rewards and flags are named wherever an environment is played, and long sums stay exact."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import jaxrl
from jaxrl.envs import StackedBox, Step, from_gymnasium, from_jax
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.contract import Recorder
from tests.helpers import KEY, Count
from tests.host.python_envs import Counter, normalized

NAMES = ("reward", "terminated", "truncated")


class Floats(Count):
    """Gives its reward and flags as floats. At the second step, they are `second`."""

    second: jax.Array = None

    def step(self, key, state, action):
        values = jnp.where(state == 1, self.second, jnp.zeros(3))
        return state + 1, Step(obs=jnp.zeros(1), **dict(zip(NAMES, values, strict=True)))


class FloatVector(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        obs, *values, info = self.env.step(actions)
        return obs, *np.where(obs[:, 0] == 2, self.second[:, None], values), info


def broken(kind, name):
    second = np.array([np.nan if each == name else 0.0 for each in NAMES], np.float32)
    if kind == "jax":
        env = from_jax(Floats(second=second), num_envs=2, max_episode_steps=3)
        return jaxrl.envs.wrappers.action_repeat(env, 1)
    if kind == "python":
        spoil = partial(Counter, lambda env, result: env.time == 2 and (result[0], *second, {}))
        return from_gymnasium(spoil, num_envs=2, max_episode_steps=3)
    env = FloatVector(SyncVectorEnv([Counter] * 2))
    env.second = second
    return from_gymnasium(env)


@pytest.mark.xdist_group("bad numbers")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["jax", "python", "vector"])
def test_a_nan_is_named_in_training_evaluation_and_recording(kind, name):
    env = broken(kind, name)
    with pytest.raises(jaxrl.TrainingError, match=f"{name} became NaN or infinite at step 4; check the environment"):
        jaxrl.train(Recorder(), env, steps=10)
    with pytest.raises(ValueError, match=f"{name} became NaN or infinite; check the environment"):
        jaxrl.evaluate(RandomPolicy(spec=env.spec), env, episodes=2, max_steps=3)
    with pytest.raises(ValueError, match=name):
        jaxrl.data.record(None, env, episodes=2, max_steps=3)


def test_a_nan_flag_is_named_in_adapting_and_filming(tmp_path):
    env, agent = broken("jax", "terminated"), jaxrl.MAML(hidden=(), rollout_length=3)
    with pytest.raises(ValueError, match="terminated became NaN"):
        jaxrl.adapt(agent, agent.init_learner(KEY, env.spec), env)
    with pytest.raises(ValueError, match="terminated became NaN"):
        jaxrl.record_video(
            RandomPolicy(spec=env.spec), env, tmp_path / "a.gif", render=lambda state: np.zeros((2, 2, 3), np.uint8)
        )


@pytest.mark.xdist_group("bad numbers")
def test_a_nan_reward_in_evaluation_ends_training():
    env, other = from_gymnasium(Counter, num_envs=2), broken("python", "reward")
    with pytest.raises(jaxrl.TrainingError, match="reward became NaN"):
        jaxrl.train(Recorder(), env, steps=10, eval_every=10, eval_env=other)


class Tenths(Count):
    def step(self, key, state, action):
        return state, Step(obs=jnp.zeros(1), reward=0.1)


def test_a_million_rewards_sum_without_drift():
    env = from_jax(Tenths())

    def step(_, episodes):
        return env.step(KEY, episodes, jnp.zeros(1, int))[0]

    assert jax.lax.fori_loop(0, 10**6, step, env.reset(KEY)).total_reward[0] == pytest.approx(100_000, abs=0.02)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Counter()), 5), "normalize_observations=True"),
        (lambda: SyncVectorEnv([lambda: wrappers.NormalizeObservation(Counter())]), "normalize_observations=True"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Counter])), "normalize_rewards=True"),
        (wrappers.NormalizeReward(Counter()), "normalize_rewards=True"),
        ([Counter(), wrappers.NormalizeReward(Counter())], "normalize_rewards=True"),
        (lambda: wrappers.vector.ClipReward(AsyncVectorEnv([normalized], context="spawn"), 0, 1), "observations=True"),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused_and_points_to_the_agents_own(source, advice):
    with pytest.raises(ValueError, match=advice):
        from_gymnasium(source)


def test_frozen_statistics_are_accepted(recwarn):
    env = wrappers.NormalizeObservation(Counter())
    env.update_running_mean = False
    from_gymnasium(env)
    assert not recwarn


def test_a_jax_stack_that_does_not_slide_is_named():
    class Shuffling(Count):
        observation_space = StackedBox(gymnasium.spaces.Box(0, 9, (2,)))

        def reset(self, key):
            return 0, jnp.zeros(2)

        def step(self, key, time, action):
            return time + 1, Step(obs=jnp.array([time % 3, time + 1], jnp.float32), reward=0.0)

    with pytest.raises(jaxrl.TrainingError, match="older frames, which a StackedBox must keep, changed at step 4"):
        jaxrl.train(Recorder(), from_jax(Shuffling()), steps=5)

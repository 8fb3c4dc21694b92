"""The five classic tasks against Gymnasium's own."""

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from tests.helpers import KEY, close

# Each task with the range of states to start from: wide enough to meet its walls, its limits and its goal.
STATES = {
    "Acrobot-v1": ([-3.1, -3.1, -12.0, -20.0], [3.1, 3.1, 12.0, 20.0]),
    "CartPole-v1": ([-2.4, -2.0, -0.2, -2.0], [2.4, 2.0, 0.2, 2.0]),
    "MountainCar-v0": ([-1.2, -0.07], [0.5, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.45, 0.07]),
    "Pendulum-v1": ([-9.0, -8.0], [9.0, 8.0]),
}
pytestmark = pytest.mark.parametrize("name", STATES)


def test_each_step_equals_gymnasiums_from_the_same_state(name):
    theirs, step = gymnasium.make(name).unwrapped, jax.jit(jaxrl.make(name).task.step)
    theirs.action_space.seed(0)
    rng, endings = np.random.default_rng(0), 0
    for _ in range(80):
        theirs.reset(seed=0)
        theirs.state = rng.uniform(*STATES[name])
        for _ in range(12):
            state, action = np.array(theirs.state, np.float32), theirs.action_space.sample()
            theirs.state = state.astype(np.float64)
            obs, reward, terminated, _, _ = theirs.step(action)
            _, ours = step(KEY, state, action)
            close(ours.obs, obs, 5e-4 if name == "Acrobot-v1" else 1e-5)
            close(ours.reward, reward)
            assert ours.terminated == terminated
            if terminated:
                endings += 1
                break
    assert (endings > 3) == (name != "Pendulum-v1")


def test_the_spaces_and_the_time_limit_are_gymnasiums(name):
    ours, theirs = jaxrl.make(name), gymnasium.make(name)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.max_episode_steps == theirs.spec.max_episode_steps


def test_first_observations_are_spread_as_gymnasiums(name):
    theirs = gymnasium.make(name)
    theirs.reset(seed=0)
    expected = np.array([theirs.reset()[0] for _ in range(4000)])
    found = np.asarray(jax.jit(jaxrl.make(name, num_envs=4000).reset)(KEY).obs)
    gaps = np.quantile(found, [0, 0.25, 0.5, 0.75, 1], axis=0) - np.quantile(expected, [0, 0.25, 0.5, 0.75, 1], axis=0)
    assert (np.abs(gaps) <= 0.06 * np.ptp(expected, axis=0)).all()

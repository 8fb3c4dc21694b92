"""Short runs on real tasks."""

import numpy as np
import pytest

import jaxrl
from jaxrl import replay, schedules
from tests.helpers import RAW, close


def train_and_score(agent, name, *, steps, num_envs=1):
    env = jaxrl.make(name, num_envs=num_envs)
    result = jaxrl.train(agent, env, steps=steps, progress=False)
    return result, jaxrl.evaluate(result.policy, env, episodes=50).mean_return


def test_dqn_solves_the_smallest_grid_and_finds_its_optimal_values():
    agent = jaxrl.DQN(gamma=1.0, dueling=True, n_step=1, learning_rate=schedules.Linear(start=1e-3, end=0.0))
    agent = agent.replace(layer_norm=False, **RAW)
    result, score = train_and_score(agent, "GridWorld-2x2-v0", steps=4000)
    close(score, 0.9)
    close(agent.q_values(result.state.learner, np.arange(2)), [[0.8, -5, 0.9, 0.8], [0.8, 1, 0.9, 0.9]], 0.01)


def test_discrete_sac_solves_the_smallest_grid():
    close(train_and_score(jaxrl.SAC(hidden=(64, 64), batch_size=64), "GridWorld-2x2-v0", steps=4000)[1], 0.9)


def test_dqn_with_prioritised_three_step_replay_learns_cartpole():
    agent = jaxrl.DQN(n_step=3, sampler=replay.Prioritized(), learning_rate=schedules.Linear(start=1e-3, end=0.0))
    # Random play lasts 22 steps.
    assert train_and_score(agent, "CartPole-v1", steps=50_000, num_envs=4)[1] > 200


@pytest.mark.parametrize("algorithm", [jaxrl.SAC, jaxrl.TD3, jaxrl.DDPG])
def test_it_learns_pendulum(algorithm):
    # Random play scores about -1200.
    assert (
        train_and_score(algorithm(hidden=(64, 64), batch_size=128, gamma=0.98), "Pendulum-v1", steps=10_000)[1] > -250
    )

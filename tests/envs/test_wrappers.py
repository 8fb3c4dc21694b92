"""Wrappers for JAX environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import jaxrl
from jaxrl.envs import StackedBox, Step, from_jax, wrappers
from tests import contract
from tests.helpers import KEY, Count


def stored(env, steps=5):
    """The (obs, reward, discount, next_obs) that training stores, and the first return that it reports."""
    (lane,), history = contract.record(env, steps)
    rows = [(s.obs.ravel().tolist(), s.rewards, s.discounts, s.next_obs.ravel().tolist()) for s in lane]
    return rows, history["episode_return"][0]


def test_a_stack_repeats_the_first_frame_and_starts_afresh_with_each_episode():
    env = wrappers.frame_stack(from_jax(Count(), max_episode_steps=3), 3)
    episode = [([0, 0, 0], 1, 0.5, [0, 0, 1]), ([0, 0, 1], 2, 0.5, [0, 1, 2]), ([0, 1, 2], 3, 0.5, [1, 2, 3])]
    assert isinstance(env.observation_space, StackedBox)
    assert stored(env) == (episode + episode[:2], 6)


def test_a_stack_is_the_same_compiled_and_eager():
    env = wrappers.frame_stack(jaxrl.make("CartPole-v1", num_envs=3), 4)

    def flat(episodes):
        return env.step(KEY, episodes, jnp.ones(3, int))[0].obs.reshape(3, -1)

    episodes = env.step(KEY, env.reset(KEY), jnp.zeros(3, int))[0]
    np.testing.assert_allclose(jax.jit(flat)(episodes), flat(episodes), atol=1e-6)


def test_the_time_feature_runs_from_one_to_zero():
    rows, _ = stored(wrappers.time_feature(from_jax(Count(), max_episode_steps=4)))
    assert [row[0] for row in rows] == [[0, 1], [1, 0.75], [2, 0.5], [3, 0.25], [0, 1]]
    assert rows[3][3] == [4, 0]
    with pytest.raises(ValueError, match="needs a time limit"):
        wrappers.time_feature(from_jax(Count()))


@pytest.mark.parametrize(("task", "limit", "discount"), [(Count(ends_at=5), None, 0), (Count(), 5, 0.5)])
def test_a_repeated_action_stops_where_the_episode_ends(task, limit, discount):
    rows, total = stored(wrappers.action_repeat(from_jax(task, max_episode_steps=limit), 3))
    assert (rows[:3], total) == ([([0], 6, 0.5, [3]), ([3], 9, discount, [5]), ([0], 6, 0.5, [3])], 15)


def test_repeating_actions_over_a_stack_stores_the_whole_stack():
    rows, _ = stored(wrappers.action_repeat(wrappers.frame_stack(from_jax(Count()), 2), 3))
    assert [row[3] for row in rows[:2]] == [[2, 3], [5, 6]]


def test_transforms_change_what_is_learned_from_but_not_the_reported_return():
    env = wrappers.transform_reward(from_jax(Count(ends_at=2)), lambda reward: -reward)
    env = wrappers.transform_observation(env, lambda obs: jnp.tile(obs * 10, 2).astype(jnp.uint8))
    assert env.observation_space == Box(0, 255, (2,), np.uint8)
    rows, total = stored(env)
    assert (rows[:2], total) == ([([0, 0], -1, 0.5, [10, 10]), ([10, 10], -2, 0, [20, 20])], 3)


class Board(jaxrl.Record):
    """It keeps a key in its state."""

    observation_space = Dict(action_mask=MultiBinary(2), cell=Discrete(3, start=1))
    action_space = Discrete(2)

    def reset(self, key):
        return key, {"action_mask": jnp.array([0, 1]), "cell": 1}

    def step(self, key, state, action):
        return key, Step(obs={"action_mask": jnp.array([1, 0]), "cell": 3}, reward=0.0)


def test_wrappers_nest_over_a_dict_and_leave_its_mask_alone():
    env = wrappers.time_feature(wrappers.frame_stack(from_jax(Board(), max_episode_steps=2), 2))
    cells = MultiDiscrete([3, 3], start=[1, 1])
    assert env.observation_space == Dict(action_mask=MultiBinary(2), cell=cells, time_left=Box(0.0, 1.0, (1,)))
    (lane,), _ = contract.record(env, 5)
    assert jax.tree.map(np.ndarray.tolist, lane[1].obs) == {"action_mask": [1, 0], "cell": [1, 3], "time_left": [0.5]}
    assert [step.actions for step in lane] == [1, 0, 1, 0, 1]


def test_physics_stay_leaves():
    assert 9.5 in jax.tree.leaves(wrappers.action_repeat(jaxrl.make("Pendulum-v1", gravity=9.5), 2))

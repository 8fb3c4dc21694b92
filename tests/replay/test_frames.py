"""Stacks of frames in the transition buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, strategies as st

import jaxrl
from jaxrl import replay
from jaxrl.envs import StackedBox
from tests.helpers import KEY, assert_identical, large_copies

add = jax.jit(lambda buffer, state, rollout: buffer.add(state, rollout))
draw = jax.jit(lambda buffer, state: buffer.sample(KEY, state, batch_size=2000))
AXES = {"first": 0, "last": -1, "plain": None}


def observed(stack):
    """Three views of a stack of three numbers: all of it on the first axis, two on the last, and the newest alone."""
    return {"first": np.outer(stack, [1, -1]), "last": np.outer([1, 2, 3], stack[1:]), "plain": np.int64(stack[-1])}


@pytest.mark.parametrize("sampler", [replay.Uniform(), replay.Prioritized()])
@given(seed=st.integers(0, 2**31), end_chance=st.sampled_from([0.0, 0.2, 1.0]), adds=st.integers(1, 25))
def test_replay_gives_back_the_stacks_that_were_seen_however_they_begin(sampler, seed, end_chance, adds):
    rng, numbers = np.random.default_rng(seed), iter(range(1, 10**6))
    buffer = replay.TransitionBuffer(capacity=2 * 17, sampler=sampler, n_step=2)
    state = buffer.init(obs=observed([0, 0, 0]), action=0, num_envs=2, stack_axes=AXES)
    stacks, steps = [[next(numbers) for _ in range(3)] for _ in range(2)], [[], []]

    def step(lane):
        valid, ended, before = rng.random() < 0.85, rng.random() < end_chance, stacks[lane]
        after, name = [*before[1:], next(numbers)], next(numbers)
        if valid:
            steps[lane].append((name, before, after, ended))
            new = next(numbers)
            starts = [0, 0, new], [new] * 3, after, [next(numbers), next(numbers), new]
            stacks[lane] = starts[rng.integers(4)] if ended else after
        flags = {"terminated": False, "truncated": ended, "valid": valid}
        return jaxrl.Rollout(obs=observed(before), actions=name, rewards=0.0, next_obs=observed(after), **flags)

    for _ in range(adds):
        rows = [step(lane) for _ in range(3) for lane in range(2)]
        state = add(buffer, state, jax.tree.map(lambda *x: np.reshape(x, (3, 2, *np.shape(x[0]))), *rows))

    expected = {}
    for lane in steps:
        for t, (name, before, after, ended) in enumerate(lane):
            if sum(1 + 3 * later[3] for later in lane[t:]) <= 17:
                expected[name] = observed(before), observed(after if ended or t + 1 == len(lane) else lane[t + 1][2])
    data = jax.device_get(draw(buffer, state).data)
    assert buffer.size(state) == len(expected)
    assert not expected or set(data.actions.tolist()) == set(expected)
    for name, pair in expected.items():
        index = np.flatnonzero(data.actions == name)[0]
        jax.tree.map(
            lambda x, y, index=index: np.testing.assert_array_equal(x[index], y), (data.obs, data.next_obs), pair
        )


ATARI = jaxrl.Spec(
    observation_space=StackedBox(Box(0, 255, (4, 84, 84), np.uint8)), action_space=Discrete(6), num_envs=4
)


def test_a_million_atari_steps_take_less_than_seven_and_a_half_gigabytes(monkeypatch):
    monkeypatch.setattr("jaxrl.accel.memory_limits.capacity", lambda: np.inf)
    # With 4 more rows for each episode, this holds a million steps if episodes last 80 or more.
    agent = jaxrl.DQN(buffer_size=1_050_000, hidden=(), sampler=replay.Prioritized())
    state = jax.eval_shape(lambda: agent.init(KEY, ATARI))
    assert 1_050_000 * 84 * 84 < sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 7.5e9


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"500,000,000 takes 3,5\d\d\.\d GB, but the device has [\d,.]+ GB"):
        jaxrl.DQN(buffer_size=500_000_000, hidden=()).init(KEY, ATARI)


def test_learning_from_stacks_copies_no_frames():
    space = StackedBox(Box(0, 255, (4, 8, 8), np.uint8))
    agent = jaxrl.DQN(buffer_size=200_000, hidden=(), batch_size=8, updates=2)
    state = jax.eval_shape(lambda: agent.init(KEY, jaxrl.Spec(observation_space=space, action_space=Discrete(2))))
    obs, flags = jnp.zeros((1, 1, 4, 8, 8), jnp.uint8), jnp.zeros((1, 1), bool)
    rollout = jaxrl.Rollout(
        obs=obs, actions=flags.astype(int), rewards=flags.astype(float), terminated=flags, truncated=flags, next_obs=obs
    )
    lowered = jax.jit(agent.learn, donate_argnums=1).lower(KEY, state, rollout, 0.0)
    assert large_copies(lowered, 200_000 * 64) == []


@pytest.mark.parametrize("length", [1, 2, 3])
def test_ending_the_episodes_is_as_if_the_newest_steps_had_been_truncated(length):
    buffer = replay.TransitionBuffer(capacity=2 * 17, sampler=replay.Prioritized(), n_step=2)
    cut = told = buffer.init(obs=np.zeros(3, int), action=0, num_envs=2, stack_axes=0)
    for episode in range(6):
        for t in range(length):
            obs = np.broadcast_to(100 * episode + t + np.arange(3), (1, 2, 3))
            ends = np.array([[False, t == length - 1 and episode % 2 == 0]])
            step = jaxrl.Rollout(
                obs=obs,
                actions=obs[..., 0],
                rewards=ends * 1.0,
                terminated=ends,
                truncated=ends & False,
                next_obs=obs + 1,
            )
            cut, told = add(buffer, cut, step), add(buffer, told, step.replace(truncated=~ends & (t == length - 1)))
        cut = jax.jit(buffer.end_episodes)(cut)
        assert_identical(draw(buffer, cut), draw(buffer, told))

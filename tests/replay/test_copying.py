"""Moving a buffer's steps into another, against a count that says which step each is."""

import jax
import numpy as np
import pytest

from jaxrl import Rollout, replay
from jaxrl.replay.copying import StepsToCopy
from tests.helpers import KEY

TIME = np.arange(30, dtype=np.float32)[:, None] + np.float32([0, 100])  # Two lanes.
ENDS = TIME % 7 == 6


def stacked(time):
    """The last two frames. An episode's first observation repeats its frame."""
    return np.stack([time - ((time % 7 > 0) & (time != 100)), time], axis=-1)


@jax.jit
def filled(buffer):
    next_obs = np.stack([TIME, np.where(ENDS, -TIME, TIME + 1)], axis=-1)
    flags = {"terminated": ENDS, "truncated": np.zeros_like(ENDS)}
    steps = Rollout(obs=stacked(TIME), actions=TIME, rewards=2 * TIME, next_obs=next_obs, **flags)
    state = buffer.init(obs=np.zeros(2, np.float32), action=0.0, num_envs=2, stack_axes=0)
    rollouts = jax.tree.map(lambda x: x.reshape(10, 3, *x.shape[1:]), steps)
    return jax.lax.scan(lambda state, rollout: (buffer.add(state, rollout), None), state, rollouts)[0]


@pytest.mark.parametrize(
    ("old", "capacity", "lanes", "times"),
    [
        # Of 20 rows, two endings take four in each lane.
        (replay.TransitionBuffer(capacity=40), 90, 3, [*range(14, 30), *range(114, 130)]),
        # The last steps are in no whole window yet.
        (replay.SequenceBuffer(capacity=200, length=3, stride=2), 200, 1, [*range(28), *range(100, 129)]),
        # Each lane offers its newest 12 rows, and the oldest steps then make room for the cuts.
        (replay.TransitionBuffer(capacity=200), 24, 2, [*range(25, 30), 120, *range(122, 130)]),
    ],
    ids=["wrapped", "windows", "smaller"],
)
def test_each_step_keeps_its_successor_and_no_episodes_are_joined(old, capacity, lanes, times):
    state, new = filled(old), replay.TransitionBuffer(capacity=capacity)
    steps = StepsToCopy.of(state.storage.rows, state.ring, state.storage.index, new, lanes)

    @jax.jit
    def move(steps):
        moved = steps.added_to(new, new.init(obs=np.zeros(2, np.float32), action=0.0, num_envs=lanes, stack_axes=0))
        return moved, new.sample(KEY, moved, 2000).data

    moved, batch = jax.device_get(move(steps))
    time, ends = batch.actions, batch.actions % 7 == 6
    assert sorted(set(time.tolist())) == times
    assert steps.valid.sum() == new.size(moved) == len(times)
    np.testing.assert_array_equal(batch.obs, stacked(time))
    np.testing.assert_array_equal(batch.next_obs, np.c_[time, np.where(ends, -time, time + 1)])
    np.testing.assert_allclose(np.c_[batch.rewards, batch.discounts], np.c_[2 * time, 0.99 * ~ends])
    assert not moved.storage.rows.ages.any()

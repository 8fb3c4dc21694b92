"""Steps in rows, with each observation stored once.

Each environment writes a ring of rows, its lane. A step takes one row, and its successor is the observation in the
next. When an episode ends, its final observation keeps that next row, and the next episode's older frames, if frames
are stacked, the ones after.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxrl.core import modes
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, PyTree
from jaxrl.replay import storage
from jaxrl.replay.frames import RowsAt, Stacks

OPTIONAL = ("memory", "extras", "info", "member_rewards")


class Rows(Record):
    """A position counts rows within a lane, and wraps round it.

    Attributes:
        cursors: The position of each lane's next step.
        ages: How many steps each lane's running episode has had.
        length: A step is whole until it lies more than this many rows behind the cursor.
    """

    obs: PyTree
    steps: dict[str, PyTree]
    cursors: Array
    ages: Array
    stacks: Stacks
    length: int = static()

    @classmethod
    def empty(cls, *, lanes: int, length: int, obs: PyTree, stack_axes: PyTree, **examples: PyTree) -> Self:
        stacks, zeros = Stacks.of(obs, stack_axes), jnp.zeros(lanes, jnp.int32)
        # Beyond `length`, a lane has rows for the newest step's successor and the oldest step's older frames.
        rows = lanes * (length + stacks.depth)
        steps = storage.allocate(examples | {"rewards": jnp.float32(0), "terminated": False, "truncated": False}, rows)
        obs = stacks.allocate(obs, rows)
        return cls(obs=obs, steps=steps, cursors=zeros, ages=jnp.copy(zeros), stacks=stacks, length=length)

    @property
    def lanes(self) -> Array:
        return jnp.arange(len(self.cursors), dtype=jnp.int32)

    @property
    def lane_rows(self) -> int:
        return self.length + self.stacks.depth

    @modes.numpy_promotion()
    def at(self, lanes: Array, positions: Array, valid: Array | bool = True) -> Array:
        """The rows at these positions; past the end, where writes are dropped, for those that are not valid."""
        return jnp.where(valid, lanes * self.lane_rows + positions % self.lane_rows, len(self.cursors) * self.lane_rows)

    @modes.numpy_promotion()
    def around(self, lanes: Array, positions: Array, valid: Array | bool = True) -> RowsAt:
        def rows_at(shifts: range) -> Array:
            return self.at(lanes, positions + jnp.array(shifts, jnp.int32).reshape(-1, *(1,) * positions.ndim), valid)

        return rows_at

    @modes.numpy_promotion()
    def behind(self, lanes: Array, positions: Array) -> Array:
        """How many rows before their lane's cursor these positions are."""
        return (self.cursors[lanes] - positions) % self.lane_rows

    def observations(self, lanes: Array, positions: Array) -> PyTree:
        return self.stacks.read(self.obs, self.around(lanes, positions))

    @modes.numpy_promotion()
    def appended(self, rollout: Rollout, valid: Array) -> tuple[Self, Array, Array]:
        """The rows with the valid steps added; and for each step, its position and its episode's age after it."""
        ended = rollout.ended & valid
        widths = (valid + self.stacks.depth * ended).astype(jnp.int32)
        positions = self.cursors + widths.cumsum(0, jnp.int32) - widths
        counts = self.ages + valid.cumsum(0, jnp.int32)
        finished = jax.lax.cummax(jnp.where(ended, counts, 0))
        given = {
            "actions": rollout.actions,
            "rewards": jnp.asarray(rollout.rewards, jnp.float32),
            "terminated": jnp.asarray(rollout.terminated, bool),
            "truncated": jnp.asarray(rollout.truncated, bool),
        }
        given |= {name: _chosen(getattr(rollout, name), self.steps[name]) for name in OPTIONAL}
        rows = self.replace(
            obs=self.stacks.write(self.obs, self.around(self.lanes, positions, valid), rollout.obs, rollout.next_obs),
            steps=storage.write("rollout", self.steps, self.at(self.lanes, positions, valid), given),
            cursors=(self.cursors + widths.sum(0, jnp.int32)) % self.lane_rows,
            ages=counts[-1] - finished[-1],
        )
        return rows, positions, counts - jnp.concatenate([jnp.zeros_like(finished[:1]), finished[:-1]])

    def truncated(self) -> Self:
        """The rows with every running episode cut short at its newest step."""
        is_open = self.ages > 0
        flags = storage.write("flags", self.steps["truncated"], self.at(self.lanes, self.cursors - 1, is_open), is_open)
        return self.replace(
            steps=self.steps | {"truncated": flags},
            cursors=(self.cursors + self.stacks.depth * is_open) % self.lane_rows,
            ages=jnp.zeros_like(self.ages),
        )


def _chosen(given: PyTree, stored: PyTree) -> PyTree:
    """The part of a rollout's field that the buffer was made to keep."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return {key: value for key, value in given.items() if key in stored}
    return None if stored is None else given

"""What the buffers that take in rollouts share. Their items are runs of steps within one episode.

An item enters at its last step, so none is cut by the write head, and it leaves when the first row that it needs is
overwritten. The `Ring` counts items, and an index leads from each of its slots to the rows.
"""

import jax.numpy as jnp

from jaxrl.core import modes, validate
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, PyTree
from jaxrl.replay import storage
from jaxrl.replay.base import BaseBuffer, BufferState
from jaxrl.replay.ring import Ring
from jaxrl.replay.rows import Rows

_OLDEST_AGE = 2**30


class Contents(Record):
    """`index` has, for each slot, the position of the item's `last` step and how many rows it `spans` up to there."""

    rows: Rows
    index: dict[str, Array]
    skipped: Array


class StepBuffer(BaseBuffer):
    """A buffer adds `_read` to this, and says with `_items` where its items end."""

    def init(
        self,
        *,
        obs: PyTree,
        action: PyTree,
        num_envs: int = 1,
        memory: PyTree = None,
        extras: PyTree = None,
        info: PyTree = None,
        member_rewards: PyTree = None,
        stack_axes: PyTree = None,
    ) -> BufferState:
        """An empty state, given one example of an observation, of an action, and of what else to keep of each step.

        Of a dict in a rollout's `memory`, `extras` or `info`, only the keys that the example has are kept.

        Args:
            stack_axes: For each leaf of `obs`, the axis along which it stacks its latest frames, oldest first, or
                `None`. Each frame is then stored once.
        """
        lanes = validate.count("num_envs", num_envs)
        ring = Ring.empty(lanes=lanes, length=-(-self.capacity // lanes))
        examples = {
            "actions": action,
            "memory": memory,
            "extras": extras,
            "info": info,
            "member_rewards": member_rewards,
        }
        rows = Rows.empty(lanes=lanes, length=ring.length, obs=obs, stack_axes=stack_axes, **examples)
        entry = {"last": jnp.int32(0)} | self._items(jnp.int32(1), jnp.bool(True))[1]
        contents = Contents(rows=rows, index=storage.allocate(entry, ring.capacity), skipped=jnp.int32(0))
        return self._empty(contents, ring)

    def add(self, state: BufferState, rollout: Rollout) -> BufferState:
        """Add the valid steps of a `[T, B, ...]` rollout.

        Within an episode each step's `obs` must be the `next_obs` of the step before, also from one `add` to the next.
        """
        old, (length, lanes) = state.storage.rows, rollout._check_shape()
        if lanes != len(old.cursors):
            raise ValueError(f"rollout has {lanes} environments, but the buffer was made for {len(old.cursors)}.")
        if (needed := self.rows_needed(length, frames=old.stacks.depth)) > old.length:
            raise ValueError(
                f"a rollout of {length} steps from {lanes} environments may need {needed * lanes} rows, but the "
                f"buffer's capacity is {state.ring.capacity}; enlarge it, or add shorter rollouts."
            )
        valid = jnp.ones((length, lanes), bool) if rollout.valid is None else jnp.asarray(rollout.valid, bool)
        rows, positions, ages = old.appended(rollout, valid)
        enters, entries = self._items(ages, rollout.ended)
        lost = valid & rollout.ended & ~enters
        return self._settled(state, rows, valid & enters, entries | {"last": positions % rows.lane_rows}, lost)

    def end_episodes(self, state: BufferState) -> BufferState:
        """Mark each environment's newest step as truncated, so that the next `add` may begin new episodes."""
        old = state.storage.rows
        ages = old.ages[None]
        enters, entries = self._items(ages, ages > 0)
        is_owed = (ages > 0) & ~self._items(ages, ages < 0)[0]
        last = (old.cursors[None] - 1) % old.lane_rows
        return self._settled(state, old.truncated(), is_owed & enters, entries | {"last": last}, is_owed & ~enters)

    def rows_needed(self, rollout_length: int, *, frames: int = 1) -> int:
        """The least capacity, for each environment, that rollouts of this length fit in."""
        return (1 + frames) * rollout_length + sum(self._shape()) - 1

    def _items(self, ages: Array, ended: Array) -> tuple[Array, dict[str, Array]]:
        """Whether an item ends at these steps of their episodes, counted from 1; and its entry in the index."""
        raise NotImplementedError

    def _shape(self) -> tuple[int, int]:
        """The most steps of burn-in that an item has, and the most after that."""
        return 0, 1

    def _period(self) -> int:
        """After how many steps of a long episode `_items` repeats itself."""
        return 1

    @modes.numpy_promotion()
    def _settled(
        self, state: BufferState, rows: Rows, enters: Array, entries: dict[str, Array], lost: Array
    ) -> BufferState:
        """The state with these rows and `[T, B]` new items, less the items that have been overwritten."""
        ring, old = state.ring, state.storage
        counted = enters.astype(jnp.int32)
        added, slots = (
            counted.sum(0, jnp.int32),
            jnp.where(enters, ring.slots(ring.sizes + counted.cumsum(0) - counted), -1),
        )
        index = storage.write("index", old.index, jnp.where(enters, slots, ring.capacity), entries)

        # Reading the index only after writing it lets XLA update it in place. Items that lost their slots are gone.
        displaced = jnp.maximum(ring.sizes + added - ring.length, 0)
        oldest = jnp.arange((1 + rows.stacks.depth) * len(enters) + self._shape()[0], dtype=jnp.int32)[:, None]
        entry = storage.read(index, ring.slots(displaced + oldest))
        moved = rows.behind(rows.lanes, old.rows.cursors)
        reach = old.rows.behind(rows.lanes, entry["last"]) + entry.get("spans", 1) - 1 + moved
        evicted = displaced + ((displaced + oldest < ring.sizes) & (reach > rows.length)).sum(0, jnp.int32)

        cleared = jnp.where(displaced + oldest < evicted, ring.slots(displaced + oldest), -1)
        wrap = _OLDEST_AGE // 2 // self._period() * self._period()
        rows = rows.replace(ages=jnp.where(rows.ages < _OLDEST_AGE, rows.ages, rows.ages - wrap))
        return BufferState(
            storage=Contents(rows=rows, index=index, skipped=old.skipped + lost.sum(dtype=jnp.int32)),
            ring=ring.advance(added=added, evicted=evicted),
            sampler=self.sampler._admit(state.sampler, added=slots, evicted=cleared),
        )

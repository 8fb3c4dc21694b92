"""A buffer of n-step transitions that stores each observation once.

Each environment writes a ring of rows. A step takes one row, and its successor is the observation in the next. When
an episode ends, its final observation keeps that next row, and the next episode's older frames, if frames are stacked,
the ones after. So rows and steps drift apart. The `Ring` counts only steps, and an index leads from each of its slots
to the step's row.
"""

import jax.numpy as jnp

from jaxrl import returns
from jaxrl.core import checks
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, PyTree, Scalar
from jaxrl.replay import storage
from jaxrl.replay.base import BaseBuffer, BufferState
from jaxrl.replay.frames import RowsAt, Stacks
from jaxrl.replay.ring import Ring


class Transitions(Record):
    """A batch for an off-policy update. Every leaf is [B, ...].

    Attributes:
        obs: Where each transition starts.
        actions: In the environment's units.
        rewards: The discounted sum over the transition's steps.
        discounts: gamma**steps, or 0 after termination.
        next_obs: Where each transition ends.
        weights: Of each example in the loss; `None` for all 1.
        info: What was stored of the first step's `info`.
    """

    obs: PyTree
    actions: PyTree
    rewards: Array
    discounts: Array
    next_obs: PyTree
    weights: Array | None = None
    info: PyTree = None


class _Rows(Record):
    obs: PyTree
    steps: dict[str, PyTree]
    serials: Array  # For each row: the serial number of the first step at or after it.
    row_of_slot: Array
    cursors: Array
    stacks: Stacks

    @property
    def lane_rows(self) -> int:
        return len(self.serials) // len(self.cursors)

    def at(self, lanes: Array, positions: Array) -> Array:
        return lanes * self.lane_rows + positions % self.lane_rows

    def around(self, lanes: Array, positions: Array, valid: Array | bool = True) -> RowsAt:
        """The rows near these positions; past the end, where writes are dropped, for those that are not valid."""

        def rows_at(shifts: range) -> Array:
            moved = positions + jnp.array(shifts, jnp.int32).reshape(-1, *(1,) * positions.ndim)
            return jnp.where(valid, self.at(lanes, moved), len(self.serials))

        return rows_at


class TransitionBuffer(BaseBuffer):
    """Takes in rollouts, and gives out `Transitions` of up to `n_step` steps.

    A transition stops early at the end of its episode and at the newest step, with the discount to match. Within an
    episode each step's `obs` must be the `next_obs` of the step before, also from one `add` to the next.

    Attributes:
        capacity: Rows over all environments, rounded up to a multiple of their number. Each step takes one row, and
            each episode one more; with stacks of k frames, k more.
    """

    n_step: int = static(default=1)
    gamma: Scalar = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_step", checks.count("n_step", self.n_step))
        object.__setattr__(self, "gamma", checks.number("gamma", self.gamma, low=0.0, high=1.0))

    def init(
        self, *, obs: PyTree, action: PyTree, num_envs: int = 1, info: PyTree = None, stack_axes: PyTree = None
    ) -> BufferState:
        """An empty state, given one example of an observation, of an action and of the `info` keys to keep.

        Args:
            stack_axes: For each leaf of `obs`, the axis along which it stacks its latest frames, oldest first, or
                `None`. Each frame is then stored once.
        """
        lanes, stacks = checks.count("num_envs", num_envs), Stacks.of(obs, stack_axes)
        ring = Ring.empty(lanes=lanes, length=-(-self.capacity // lanes))
        # Beyond its slots, a lane has rows for the newest step's successor and the oldest step's older frames.
        rows = lanes * (ring.length + stacks.depth)
        step = {"actions": action, "rewards": jnp.float32(0), "terminated": False, "truncated": False, "info": info}
        columns = _Rows(
            obs=stacks.allocate(obs, rows),
            steps=storage.allocate(step, rows),
            serials=jnp.zeros(rows, jnp.int32),
            row_of_slot=jnp.zeros(ring.capacity, jnp.int32),
            cursors=jnp.zeros(lanes, jnp.int32),
            stacks=stacks,
        )
        return self._empty(columns, ring)

    def add(self, state: BufferState, rollout: Rollout) -> BufferState:
        """Add the valid steps of a `[T, B, ...]` rollout."""
        old, ring, depth = state.storage, state.ring, state.storage.stacks.depth
        length, lanes = rollout.checked_shape()
        if lanes != len(old.cursors):
            raise ValueError(f"rollout has {lanes} environments, but the buffer was made for {len(old.cursors)}.")
        if (most := (1 + depth) * length) > ring.length:
            raise ValueError(
                f"a rollout of {length} steps from {lanes} environments may need {most * lanes} rows, but the "
                f"buffer's capacity is {ring.capacity}; enlarge it, or add shorter rollouts."
            )
        valid = jnp.ones((length, lanes), bool) if rollout.valid is None else jnp.asarray(rollout.valid, bool)
        counted, widths = valid.astype(jnp.int32), (valid * (1 + depth * rollout.ended)).astype(jnp.int32)
        positions = old.cursors + widths.cumsum(0) - widths
        offsets = ring.sizes + counted.cumsum(0) - counted
        cursors = (old.cursors + widths.sum(0)) % old.lane_rows

        lane = jnp.arange(lanes, dtype=jnp.int32)
        rows_at = old.around(lane, positions, valid)
        own = rows_at(range(1))[0]
        shifts = jnp.arange(1 + depth, dtype=jnp.int32)[:, None, None]
        claimed = jnp.where(shifts <= widths, rows_at(range(1 + depth)), len(old.serials))
        slots = jnp.where(valid, ring.slots(offsets), ring.capacity)
        steps = {
            "actions": rollout.actions,
            "rewards": jnp.asarray(rollout.rewards, jnp.float32),
            "terminated": jnp.asarray(rollout.terminated, bool),
            "truncated": jnp.asarray(rollout.truncated, bool),
            "info": _chosen(rollout.info, old.steps["info"]),
        }
        new = old.replace(
            obs=old.stacks.write(old.obs, rows_at, rollout.obs, rollout.next_obs),
            steps=storage.write("rollout", old.steps, own, steps),
            serials=storage.write("serials", old.serials, claimed, ring.serials(offsets + (shifts > 0))),
            row_of_slot=storage.write("rows", old.row_of_slot, slots, own),
            cursors=cursors,
        )
        return self._settled(state, new, added=counted.sum(0), slots=slots, most=most)

    def end_episodes(self, state: BufferState) -> BufferState:
        """Mark each environment's newest step as truncated, so that the next `add` may begin new episodes."""
        old, ring, depth = state.storage, state.ring, state.storage.stacks.depth
        newest = storage.read(old.row_of_slot, ring.slots(ring.sizes - 1))
        step = storage.read(old.steps, newest)
        is_open = (ring.sizes > 0) & ~step["terminated"] & ~step["truncated"]
        claimed = old.around(jnp.arange(len(is_open)), old.cursors, is_open)(range(depth))
        truncated = storage.write(
            "flags", old.steps["truncated"], jnp.where(is_open, newest, len(old.serials)), is_open
        )
        new = old.replace(
            steps=old.steps | {"truncated": truncated},
            serials=storage.write(
                "serials", old.serials, claimed, jnp.broadcast_to(ring.serials(ring.sizes), claimed.shape)
            ),
            cursors=(old.cursors + depth * is_open) % old.lane_rows,
        )
        return self._settled(state, new, added=0, slots=jnp.zeros(0, jnp.int32), most=depth)

    def _settled(self, state: BufferState, new: _Rows, *, added: Array | int, slots: Array, most: int) -> BufferState:
        """The state with these rows, less the steps that they have overwritten: at most `most` in each lane."""
        ring, lane = state.ring, jnp.arange(len(new.cursors), dtype=jnp.int32)
        # The row at the cursor is spoken for, and a step survives only with all of its frames.
        evicted = (storage.read(new.serials, new.at(lane, new.cursors + new.stacks.depth)) - ring.oldest) % ring.period
        candidates = jnp.arange(most, dtype=jnp.int32)[:, None]
        cleared = jnp.where(candidates < evicted, ring.slots(candidates), -1)
        return BufferState(
            storage=new,
            ring=ring.advance(added=added, evicted=evicted),
            sampler=self.sampler.admit(state.sampler, added=slots, evicted=cleared),
        )

    def _read(self, state: BufferState, slots: Array, weights: Array) -> Transitions:
        columns, ring = state.storage, state.ring
        first = storage.read(columns.row_of_slot, slots)
        lane, position = jnp.divmod(first, columns.lane_rows)
        ahead = jnp.arange(self.n_step, dtype=jnp.int32)[:, None]
        window = storage.read(columns.steps, columns.at(lane, position + ahead))
        newest = ring.offsets(slots) + ahead + 1 >= ring.sizes[lane]
        last = window["terminated"] | window["truncated"] | newest
        summed = returns.sum_window(window["rewards"], window["terminated"], last, self.gamma)
        step = storage.read(columns.steps, first)
        return Transitions(
            obs=columns.stacks.read(columns.obs, columns.around(lane, position)),
            actions=step["actions"],
            rewards=summed.rewards,
            discounts=summed.discounts,
            next_obs=columns.stacks.read(columns.obs, columns.around(lane, position + summed.steps)),
            weights=weights,
            info=step["info"],
        )


def _chosen(info: PyTree, stored: PyTree) -> PyTree:
    """The part of `info` that the buffer was made to keep."""
    if isinstance(stored, dict) and isinstance(info, dict):
        return {key: value for key, value in info.items() if key in stored}
    return None if stored is None else info

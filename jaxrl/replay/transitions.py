"""A buffer of n-step transitions that stores each observation once.

Each environment writes a ring of rows. A step takes one row, and its successor is the observation in the next. When
an episode ends, its final observation keeps that next row, so rows and steps drift apart. The `Ring` counts only
steps, and an index leads from each of its slots to the step's row.
"""

import jax
import jax.numpy as jnp

from jaxrl import returns
from jaxrl.core import checks
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, PyTree, Scalar
from jaxrl.replay import storage
from jaxrl.replay.base import BaseBuffer, BufferState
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


class TransitionBuffer(BaseBuffer):
    """Takes in rollouts, and gives out `Transitions` of up to `n_step` steps.

    A transition stops early at the end of its episode and at the newest step, with the discount to match. Within an
    episode each step's `obs` must be the `next_obs` of the step before, also from one `add` to the next.

    Attributes:
        capacity: Rows over all environments, rounded up to a multiple of their number. Each step takes one row, and
            so does each episode's final observation.
    """

    n_step: int = static(default=1)
    gamma: Scalar = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_step", checks.count("n_step", self.n_step))
        object.__setattr__(self, "gamma", checks.number("gamma", self.gamma, low=0.0, high=1.0))

    def init(self, *, obs: PyTree, action: PyTree, num_envs: int = 1, info: PyTree = None) -> BufferState:
        """An empty state, given one example of an observation, of an action and of the `info` keys to keep."""
        lanes = checks.count("num_envs", num_envs)
        ring = Ring.empty(lanes=lanes, length=-(-self.capacity // lanes))
        rows = lanes * (ring.length + 1)
        step = {"actions": action, "rewards": jnp.float32(0), "terminated": False, "truncated": False, "info": info}
        columns = _Rows(
            obs=storage.allocate(obs, rows),
            steps=storage.allocate(step, rows),
            serials=jnp.zeros(rows, jnp.int32),
            row_of_slot=jnp.zeros(ring.capacity, jnp.int32),
            cursors=jnp.zeros(lanes, jnp.int32),
        )
        return self._empty(columns, ring)

    def add(self, state: BufferState, rollout: Rollout) -> BufferState:
        """Add the valid steps of a `[T, B, ...]` rollout."""
        old, ring = state.storage, state.ring
        length, lanes = rollout.checked_shape()
        if lanes != len(old.cursors):
            raise ValueError(f"rollout has {lanes} environments, but the buffer was made for {len(old.cursors)}.")
        if 2 * length > ring.length:
            raise ValueError(
                f"a rollout of {length} steps from {lanes} environments may need {2 * length * lanes} rows, but the "
                f"buffer's capacity is {ring.capacity}; enlarge it, or add shorter rollouts."
            )
        valid = jnp.ones((length, lanes), bool) if rollout.valid is None else jnp.asarray(rollout.valid, bool)
        counted, widths = valid.astype(jnp.int32), (valid * (1 + rollout.ended)).astype(jnp.int32)
        positions = old.cursors + widths.cumsum(0) - widths
        offsets = ring.sizes + counted.cumsum(0) - counted
        cursors = (old.cursors + widths.sum(0)) % (ring.length + 1)

        lane = jnp.arange(lanes, dtype=jnp.int32)
        pair = jnp.arange(2, dtype=jnp.int32)[:, None, None]
        # A step's row and its successor's. Where the next step follows, that row is written twice with one value.
        rows = jnp.where(valid, _row(ring, lane, positions + pair), len(old.serials))
        slots = jnp.where(valid, ring.slots(offsets), ring.capacity)
        checks.same_leaves(obs=rollout.obs, next_obs=rollout.next_obs)
        both_obs = jax.tree.map(lambda *sides: jnp.stack(sides), rollout.obs, rollout.next_obs)
        steps = {
            "actions": rollout.actions,
            "rewards": jnp.asarray(rollout.rewards, jnp.float32),
            "terminated": jnp.asarray(rollout.terminated, bool),
            "truncated": jnp.asarray(rollout.truncated, bool),
            "info": _chosen(rollout.info, old.steps["info"]),
        }
        new = _Rows(
            obs=storage.write("obs and next_obs", old.obs, rows, both_obs),
            steps=storage.write("rollout", old.steps, rows[0], steps),
            serials=storage.write("serials", old.serials, rows, ring.serials(offsets + pair)),
            row_of_slot=storage.write("rows", old.row_of_slot, slots, rows[0]),
            cursors=cursors,
        )

        # The row at the cursor is spoken for, so the one after it is the oldest that survives.
        evicted = (storage.read(new.serials, _row(ring, lane, cursors + 1)) - ring.oldest) % ring.period
        candidates = jnp.arange(2 * length, dtype=jnp.int32)[:, None]
        cleared = jnp.where(candidates < evicted, ring.slots(candidates), -1)
        return BufferState(
            storage=new,
            ring=ring.advance(added=counted.sum(0), evicted=evicted),
            sampler=self.sampler.admit(state.sampler, added=slots, evicted=cleared),
        )

    def _read(self, state: BufferState, slots: Array, weights: Array) -> Transitions:
        columns, ring = state.storage, state.ring
        first = storage.read(columns.row_of_slot, slots)
        lane, position = jnp.divmod(first, ring.length + 1)
        ahead = jnp.arange(self.n_step, dtype=jnp.int32)[:, None]
        window = storage.read(columns.steps, _row(ring, lane, position + ahead))
        newest = ring.offsets(slots) + ahead + 1 >= ring.sizes[lane]
        last = window["terminated"] | window["truncated"] | newest
        summed = returns.sum_window(window["rewards"], window["terminated"], last, self.gamma)
        step = storage.read(columns.steps, first)
        return Transitions(
            obs=storage.read(columns.obs, first),
            actions=step["actions"],
            rewards=summed.rewards,
            discounts=summed.discounts,
            next_obs=storage.read(columns.obs, _row(ring, lane, position + summed.steps)),
            weights=weights,
            info=step["info"],
        )


def _row(ring: Ring, lanes: Array, positions: Array) -> Array:
    """A lane has one row more than slots, for the newest step's successor."""
    return lanes * (ring.length + 1) + positions % (ring.length + 1)


def _chosen(info: PyTree, stored: PyTree) -> PyTree:
    """The part of `info` that the buffer was made to keep."""
    if isinstance(stored, dict) and isinstance(info, dict):
        return {key: value for key, value in info.items() if key in stored}
    return None if stored is None else info

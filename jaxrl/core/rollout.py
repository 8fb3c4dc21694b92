"""The record that environments produce and that agents and buffers consume."""

import jax
import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.record import Record
from jaxrl.core.types import Array, PyTree


class StartOnly(dict[str, PyTree]):
    """A part of a policy's memory that is too large to keep for every step. A rollout has its first, as [1, B, ...]."""


jax.tree_util.register_pytree_with_keys(
    StartOnly,
    lambda part: ([(jax.tree_util.DictKey(name), part[name]) for name in sorted(part)], tuple(sorted(part))),
    lambda names, values: StartOnly(zip(names, values, strict=True)),
)


def drop_start_only(tree: PyTree) -> PyTree:
    """The tree with each `StartOnly` part emptied."""
    return jax.tree.map(lambda part: StartOnly() if _is_start_only(part) else part, tree, is_leaf=_is_start_only)


def restore_start_only(tree: PyTree, source: PyTree) -> PyTree:
    """The tree with each `StartOnly` part taken from `source`."""
    return jax.tree.map(lambda own, other: other if _is_start_only(own) else own, tree, source, is_leaf=_is_start_only)


def with_start_memory(steps: PyTree, start: PyTree) -> PyTree:
    """A rollout's memory, from the steps' without their `StartOnly` parts, and the whole one that it began with."""

    def add_time(part: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], part) if _is_start_only(part) else part

    return restore_start_only(steps, jax.tree.map(add_time, start, is_leaf=_is_start_only))


def _is_start_only(part: PyTree) -> bool:
    return isinstance(part, StartOnly)


class Rollout(Record):
    """`T` consecutive steps of `B` environments. Every leaf is `[T, B, ...]`.

    Attributes:
        obs: What the policy saw.
        actions: What the environment received.
        rewards: The reward for each action; for a team, the sum of its members'.
        terminated: The episode reached an ending, so nothing follows `next_obs`.
        truncated: The episode was cut short, so `next_obs` still has a value.
        next_obs: The true successor, from before any reset.
        valid: False on padding steps, which buffers, losses and statistics skip. `None` if there are none.
        first: The step is its episode's first.
        last_rewards: The reward of the step before, and 0 on an episode's first step.
        memory: The policy's memory as each step began. Large hidden states are kept for the first only, as [1, B, ...].
        extras: What else the policy reported, such as log-probabilities.
        info: What else the environment reported. Of a Python environment's, the numbers that `info_keys` names.
        member_rewards: A team's rewards, by member; or a game's, by player.
    """

    obs: PyTree
    actions: PyTree
    rewards: Array
    terminated: Array
    truncated: Array
    next_obs: PyTree
    valid: Array | None = None
    first: Array | None = None
    last_rewards: Array | None = None
    memory: PyTree = None
    extras: PyTree = None
    info: PyTree = None
    member_rewards: dict[str | int, Array] | None = None
    _bad_flags: dict[str, Array] | None = None  # As in `Step`.

    @property
    def ended(self) -> Array:
        """Where an episode stops, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)

    @property
    def episode_ids(self) -> Array:
        """Numbers that count up at each new episode of an environment. A padding step has one to itself."""
        is_last = self.ended if self.valid is None else self.ended | ~self.valid | ~jnp.roll(self.valid, -1, axis=0)
        return is_last.cumsum(0) - is_last.astype(int)

    def _check_shape(self) -> tuple[int, ...]:
        """`(T, B)`, provided that all fields agree on it."""
        shape = validate.leading_axes("rollout", drop_start_only(self), axes=2)
        flags = {"terminated": self.terminated, "truncated": self.truncated}
        if self.valid is not None:
            flags["valid"] = self.valid
        rewards, *_ = validate.same_shape(rewards=self.rewards, **flags)
        if rewards.shape != shape:
            raise ValueError(f"rollout.rewards has shape {rewards.shape}, but should be [T, B] = {shape}.")
        return shape

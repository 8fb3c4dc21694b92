"""The record that environments produce and that agents and buffers consume."""

import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.record import Record
from jaxrl.core.types import Array, PyTree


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
        memory: The policy's memory as each step began.
        extras: What else the policy reported, such as log-probabilities.
        info: What else the environment reported. Of a Python environment's, the numbers that `info_keys` names.
        member_rewards: A team's rewards, by member.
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
        shape = validate.leading_axes("rollout", self, axes=2)
        flags = {"terminated": self.terminated, "truncated": self.truncated}
        if self.valid is not None:
            flags["valid"] = self.valid
        rewards, *_ = validate.same_shape(rewards=self.rewards, **flags)
        if rewards.shape != shape:
            raise ValueError(f"rollout.rewards has shape {rewards.shape}, but should be [T, B] = {shape}.")
        return shape

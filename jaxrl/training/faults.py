"""Finding the first number of a run that is not finite, without leaving the compiled program."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import checks, masks
from jaxrl.core.arrays import select
from jaxrl.core.counter import Counter
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, PyTree

_NAME_BYTES = 64


class TrainingError(RuntimeError):
    """A quantity became NaN or infinite, or an action mask allowed nothing.

    Attributes:
        quantity: Which one did so first, such as "reward" or "critic_loss".
        step: At which environment step, counted over all environments.
    """

    def __init__(self, quantity: str, step: int) -> None:
        super().__init__(quantity, step)
        self.quantity, self.step = quantity, step

    def __str__(self) -> str:
        if self.quantity == masks.KEY:
            return f"{masks.KEY} allowed no action at step {self.step}; check the environment."
        from_env = self.quantity.startswith(("observation", "reward"))
        advice = "check the environment" if from_env else "try a lower learning_rate, or set max_grad_norm"
        return f"{self.quantity} became NaN or infinite at step {self.step}; {advice}."


class Fault(Record):
    """The first non-finite quantity. Its name is held as bytes, so that the state's form does not depend on it."""

    name: Array
    step: Counter

    @classmethod
    def none(cls) -> Self:
        return cls(name=jnp.zeros(_NAME_BYTES, jnp.uint8), step=Counter.of(0))

    @property
    def found(self) -> Array:
        return self.name[..., 0] != 0

    def note(self, names: Sequence[str], which: Array | int, step: Counter, *, found: Array) -> Self:
        """Record `names[which]` if `found`, unless there is an earlier fault."""
        table = np.array([name.encode() for name in names], f"S{_NAME_BYTES}").view(np.uint8).reshape(len(names), -1)
        return select(found & ~self.found, self.replace(name=jnp.asarray(table)[which], step=step), self)

    def raise_if_found(self) -> None:
        if name := np.asarray(self.name).tobytes().rstrip(b"\0"):
            raise TrainingError(name.decode(errors="ignore"), self.step.exact())


def watched(spec: Spec, rollout: Rollout) -> list[tuple[str, Array]]:
    """A rollout's floating-point arrays by name, in the order in which a step produces them."""
    stuck = jnp.where(masks.is_stuck(spec, rollout.obs), jnp.nan, 0.0) if masks.present(spec) else None
    parts = [("observation", rollout.obs), (masks.KEY, stuck), ("action", rollout.actions)]
    parts += [("observation", rollout.next_obs), ("reward", rollout.rewards)]
    return [(checks.leaf_name(name, path), leaf) for name, tree in parts for path, leaf in _floating(tree)]


def first_in(spec: Spec, rollout: Rollout) -> Array:
    """Where the first non-finite number is: time * len(watched) + its place there. With none, time is the length."""
    length, num_envs = rollout.rewards.shape
    arrays = [array.reshape(length, num_envs, -1) for _, array in watched(spec, rollout)]
    bad = jnp.stack([~jnp.isfinite(array).all(-1) for array in arrays], axis=1)
    if rollout.valid is not None:
        bad &= rollout.valid[:, None]
    positions = jnp.arange(length * len(arrays), dtype=jnp.int32).reshape(length, -1, 1)
    return jnp.where(bad, positions, positions.size).min()


def any_in(tree: PyTree) -> Array:
    """Whether any number in the pytree is not finite."""
    return jnp.array([~jnp.isfinite(leaf).all() for _, leaf in _floating(tree)], bool).any()


def _floating(tree: PyTree) -> list[tuple[tuple[object, ...], Array]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(path, leaf) for path, leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]

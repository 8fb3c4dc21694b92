"""Single steps, out of their episodes."""

from typing import Any, Self

import jax
import numpy as np

from jaxrl.core import validate
from jaxrl.core.record import Record
from jaxrl.core.types import PyTree


class Steps(Record):
    """A batch of transitions. Every leaf is [B, ...].

    Attributes:
        actions: In the environment's units.
        next_obs: The true successors.
        terminated: Nothing follows `next_obs`. By default false, as is `truncated`.
        rewards: `None` if there are none.

    Example:
        >>> steps = Steps(obs=np.array([0, 1]), actions=np.array([5, 6]), next_obs=np.array([1, 2]))
        >>> len(steps), steps[1:].actions.tolist()
        (2, [6])
    """

    obs: PyTree
    actions: PyTree
    next_obs: PyTree
    terminated: Any = None
    truncated: Any = None
    rewards: Any = None
    info: PyTree = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, as_arrays(name, value))
        (size,) = validate.leading_axes("steps", self)
        validate.same_structure(obs=self.obs, next_obs=self.next_obs)
        for now, after in zip(jax.tree.leaves(self.obs), jax.tree.leaves(self.next_obs), strict=True):
            if now.shape != after.shape:
                raise ValueError(f"next_obs has shape {after.shape} but obs has {now.shape}.")
        for name in ("terminated", "truncated"):
            flags = getattr(self, name)
            object.__setattr__(self, name, np.zeros(size, bool) if flags is None else as_flags(name, flags))
        for name in ("terminated", "truncated", "rewards"):
            if (column := getattr(self, name)) is not None and np.shape(column) != (size,):
                raise ValueError(f"{name} has shape {np.shape(column)}, but should be [B] = ({size},).")

    def __len__(self) -> int:
        return len(self.terminated)

    def __getitem__(self, index: int | slice | np.ndarray | jax.Array | list[int]) -> Self:
        """The steps at a slice, or at an array of indices or flags."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def shuffled(self, *, seed: int = 0) -> Self:
        return self[np.random.default_rng(validate.seed("seed", seed)).permutation(len(self))]


def as_arrays(name: str, value: object) -> PyTree:
    """Dicts and tuples are structure, and lists are arrays."""
    if isinstance(value, dict):
        return {key: as_arrays(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(as_arrays(f"{name}[{index}]", part) for index, part in enumerate(value))
    if value is None or isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal shapes.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers only.")
    return array


def as_flags(name: str, values: Any) -> Any:
    if not isinstance(values, jax.core.Tracer) and values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise ValueError(f"{name} must hold true and false, or 1 and 0.")
    return values.astype(bool)

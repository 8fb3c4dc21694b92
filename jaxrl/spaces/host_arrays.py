"""Between values as Python environments write them and arrays of the spaces' shapes and dtypes."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from jaxrl import spaces
from jaxrl.core.plain_types import PyTree

_FLOAT32 = np.dtype(np.float32)


def copied(name: str, value: object, shape: tuple[int, ...], needs: object) -> np.ndarray:
    """A new array of this shape. One number passes for a list of one, and the other way round."""
    try:
        array = np.array(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but is {value!r}.")
    if array.shape == shape:
        return array
    if (*array.shape, 1) == shape or array.shape == (*shape, 1):
        return array.reshape(shape)
    raise ValueError(f"{name} has shape {array.shape}, but {needs} needs {shape}.")


def observation(space: Space, obs: PyTree, batch_shape: tuple[int, ...] = ()) -> list[np.ndarray]:
    """Copies of an observation's parts, since the environment may write to its own again."""
    if _is_plain(space, obs, batch_shape):
        return [obs.copy()]
    parts = spaces.unpack("obs", space, obs)
    return [copied(name, part, batch_shape + leaf.shape, leaf) for name, leaf, part in parts]


def in_dtype(name: str, space: Any, values: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Observations of an innermost space in the dtype that JAX uses, provided that only precision is lost.

    A box's bounds are not checked, because many well-known environments overstep theirs. A worker, which
    has no JAX to ask, passes the `dtype`.
    """
    if type(space) is Box and values.dtype is space.dtype is _FLOAT32:
        return values
    dtype = spaces.dtype_of(space) if dtype is None else dtype
    converted = values
    if values.dtype != dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = values.astype(dtype)
        if dtype.kind != "f" and (changed := converted != values).any():
            raise ValueError(f"{name} holds {values[changed][0]}, which {dtype} cannot, and its space is {space}.")
    if not isinstance(space, Box):
        low = 0 if isinstance(space, MultiBinary) else space.start
        count = space.n if isinstance(space, Discrete) else space.nvec if isinstance(space, MultiDiscrete) else 2
        if (outside := (values < low) | (values >= low + count)).any():
            raise ValueError(f"{name} holds {values[outside][0]}, which is outside {space}.")
    return converted


def observations(space: Space, obs: PyTree) -> PyTree:
    """One observation or a batch, as a pytree. One alone may be as untidy as those that training accepts."""
    if _is_plain(space, obs, ()):
        return in_dtype("obs", space, obs.copy())
    parts = spaces.unpack("obs", space, obs)
    shapes = [(np.shape(part), leaf.shape) for _, leaf, part in parts]
    batch_shape = shapes[0][0][: max(len(shapes[0][0]) - len(shapes[0][1]), 0)]
    if any(shape != batch_shape + own for shape, own in shapes) and all(np.prod(a) == np.prod(b) for a, b in shapes):
        batch_shape = ()
    leaves = [in_dtype(name, leaf, copied(name, part, batch_shape + leaf.shape, leaf)) for name, leaf, part in parts]
    return spaces.innermost(space)[1].unflatten(leaves)


def action(space: Space, values: np.ndarray) -> np.ndarray:
    """Actions of an innermost space in its own dtype, in an array that the environment may write to."""
    converted = np.array(values, space.dtype)
    if converted.dtype != values.dtype and isinstance(space, Box):
        return np.clip(converted, space.low, space.high)  # A bound in float32 may lie outside the one in float64.
    return converted


def check_slides(name: str, axis: int, before: np.ndarray, after: np.ndarray, valid: np.ndarray) -> None:
    """Refuse a stack that did not move on by one frame, since replay would give back other frames."""
    old, new = np.moveaxis(before, axis + 1, 1)[valid, 1:], np.moveaxis(after, axis + 1, 1)[valid, :-1]
    if not np.array_equal(old, new, equal_nan=old.dtype.kind == "f"):
        raise ValueError(
            f"{name} is a StackedBox along axis {axis}, but a step changed its older frames; correct the axis, or "
            "make the space a plain Box."
        )


def _is_plain(space: Space, obs: object, batch_shape: tuple[int, ...]) -> bool:
    """The usual case, which a Python loop meets at every step: floats in the shape of a box."""
    if type(obs) is not np.ndarray or type(space) is not Box:
        return False
    return obs.dtype.kind == "f" and obs.shape == batch_shape + space.shape

"""Small operations on arrays and pytrees, for writing agents."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxrl import parallel
from jaxrl.core import modes
from jaxrl.core.types import Array, ArrayLike, PyTree
from jaxrl.core.validate import same_shape

__all__ = ["masked_mean", "merge_axes", "pick", "pick_row", "same_shape", "select", "weighted"]

_MOST_FUSED = 32


def floats(value: ArrayLike) -> Array:
    """`value` as a floating-point array; one that already is keeps its precision."""
    array = jnp.asarray(value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def nan_unless(is_valid: Array, values: Array) -> Array:
    """`values`, and NaN where they are not valid."""
    with jax.debug_nans(False):  # Without `jit`, it would stop at the constant.
        return jnp.where(is_valid, values, jnp.nan)


@modes.numpy_promotion()
def pick(values: Array, index: Array) -> Array:
    """`values[..., index]` for each example, and NaN where the index is out of range (JAX would clamp or wrap)."""
    size = values.shape[-1]
    # A masked sum, since the gradient of a gather is a scatter, which is slower.
    picked = jnp.where(jnp.arange(size) == index[..., None], values, 0.0).sum(-1)
    return nan_unless((index >= 0) & (index < size), picked)


def pick_row(values: Array, index: Array) -> Array:
    """As `pick`, for `values[..., index, :]`: such as the atoms of the action that was taken."""
    return pick(values.swapaxes(-1, -2), index[..., None])


def unravel(index: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    """The index along each axis, from one into a flattened array of this shape."""
    return tuple(index // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))


def weighted(weights: Array, values: Array) -> Array:
    """`weights * values`, but exactly 0 where the weight is 0, even if the value is infinite or NaN."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0.0, values)


def masked_mean(values: Array, mask: Array | None) -> Array:
    """The mean of the values where `mask` is true; 0 if there are none.

    With several devices it is this one's part: their mean is that over all of the values.
    """
    if mask is None:
        return values.mean()
    return jnp.where(mask, values, 0.0).sum() / counted(mask)


def counted(mask: Array) -> Array:
    """How many flags are true, but at least 1; with several devices, an even share of that."""
    return jnp.maximum(parallel.total(mask.sum()), 1).astype(jnp.float32) / parallel.count()


def select(condition: ArrayLike, on_true: PyTree, on_false: PyTree) -> PyTree:
    """`jnp.where` over pytrees, with the condition matched to the *leading* axes of each leaf."""
    flags = jnp.asarray(condition)

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(flags.reshape(flags.shape + (1,) * (jnp.ndim(b) - flags.ndim)), a, b)

    return jax.tree.map(choose, on_true, on_false)


def merge_axes(tree: PyTree, axes: int) -> PyTree:
    """Merge the first `axes` axes of every leaf into one. With `axes=0` this adds an axis of length 1."""
    return jax.tree.map(lambda x: jnp.reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:])), tree)


def over_one_batch_axis(function: Callable[..., PyTree], batch_shape: tuple[int, ...], *inputs: PyTree) -> PyTree:
    """Call a function that expects exactly one batch axis on inputs that have any number of them."""
    outputs = function(*merge_axes(inputs, len(batch_shape)))
    return jax.tree.map(lambda x: x.reshape(*batch_shape, *x.shape[1:]) if batch_shape else x[0], outputs)


def strongly_typed(tree: PyTree) -> PyTree:
    """Every leaf as an array with a fixed dtype. Weak types change inside a loop, which compiles it again."""

    def fix(leaf: ArrayLike) -> Array:
        array = jnp.asarray(leaf)
        return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map(fix, tree)


def concatenate(parts: list[Array], axis: int) -> Array:
    """`jnp.concatenate`, for any number of parts. XLA compiles a fused loop in time quadratic in its inputs."""
    while len(parts) > _MOST_FUSED:
        groups = (parts[start : start + _MOST_FUSED] for start in range(0, len(parts), _MOST_FUSED))
        parts = [jax.lax.optimization_barrier(jnp.concatenate(group, axis)) for group in groups]
    return jnp.concatenate(parts, axis)

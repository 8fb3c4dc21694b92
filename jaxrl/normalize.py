"""Running means and variances, for scaling observations and rewards.

Example:
    >>> stats = update(init(0.0), jnp.array([1.0, 3.0]))
    >>> standardize(stats, jnp.array([1.0, 2.0]))
    Array([-1.,  0.], dtype=float32)
"""

import jax
import jax.numpy as jnp

from jaxrl.core import checks, modes, shards
from jaxrl.core.arrays import select
from jaxrl.core.record import Record
from jaxrl.core.types import Array, ArrayLike, PyTree, Scalar

__all__ = ["Stats", "init", "scale", "standardize", "update"]

_EPSILON = 1e-8


class Stats(Record):
    """The moments of the `count` items seen so far. Leaves that are not floating-point have `None` for moments."""

    count: Array
    mean: PyTree
    variance: PyTree


def init(example: PyTree) -> Stats:
    """Statistics for items like `example`, starting at mean 0 and variance 1."""

    def zeros(leaf: ArrayLike) -> Array | None:
        array = jnp.asarray(leaf)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.zeros(array.shape, jnp.promote_types(array.dtype, jnp.float32)) if is_float else None

    mean = jax.tree.map(zeros, example)
    return Stats(count=jnp.zeros((), jnp.float32), mean=mean, variance=jax.tree.map(jnp.ones_like, mean))


@modes.numpy_promotion()
def update(stats: Stats, batch: PyTree, *, mask: ArrayLike | None = None) -> Stats:
    """Take in a batch with any leading axes, leaving out the items where `mask` is false (Chan et al., 1979)."""
    shape = _batch_shape(stats, batch)
    if shape is None:
        return stats
    keep = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
    if keep.shape != shape:
        raise ValueError(f"mask has shape {keep.shape} but the batch has the leading axes {shape}.")
    added = shards.total(keep.sum().astype(jnp.float32))
    count = stats.count + added
    # A share, not a sum: once float32 can no longer count, this goes on as a very slow moving average.
    share = added / jnp.maximum(count, 1.0)

    def average(values: Array) -> Array:
        total = select(keep, values, jnp.zeros_like(values)).sum(tuple(range(len(shape))))
        return shards.total(total) / jnp.maximum(added, 1.0)

    def merge_mean(mean: Array, values: Array) -> Array:
        return mean + share * (average(values.astype(mean.dtype)) - mean)

    def merge_variance(mean: Array, values: Array, variance: Array) -> Array:
        centre = average(values.astype(mean.dtype))
        batch_variance = average(jnp.square(values - centre))
        return (1 - share) * variance + share * batch_variance + share * (1 - share) * jnp.square(centre - mean)

    measured = _measured(stats, batch)
    return Stats(
        count=count,
        mean=jax.tree.map(merge_mean, stats.mean, measured),
        variance=jax.tree.map(merge_variance, stats.mean, measured, stats.variance),
    )


@modes.numpy_promotion()
def standardize(stats: Stats, values: PyTree, *, clip: Scalar | None = 10.0) -> PyTree:
    """(values - mean) / standard deviation, within plus or minus `clip`. Leaves without moments pass unchanged."""
    _batch_shape(stats, values)
    centred = jax.tree.map(lambda x, mean: x if mean is None else x - mean, values, stats.mean)
    return scale(stats, centred, clip=clip)


@modes.numpy_promotion()
def scale(stats: Stats, values: PyTree, *, clip: Scalar | None = 10.0) -> PyTree:
    """As `standardize`, but without the shift, which would change the task if the values are rewards."""
    _batch_shape(stats, values)

    def divide(x: Array, variance: Array | None) -> Array:
        if variance is None:
            return x
        scaled = x * jax.lax.rsqrt(variance + _EPSILON)
        return scaled if clip is None else jnp.clip(scaled, -clip, clip)

    return jax.tree.map(divide, values, stats.variance)


def _measured(stats: Stats, values: PyTree) -> PyTree:
    """Only those leaves that have moments."""
    return jax.tree.map(lambda x, mean: None if mean is None else jnp.asarray(x), values, stats.mean)


def _batch_shape(stats: Stats, values: PyTree) -> tuple[int, ...] | None:
    shape = None
    leaves = jax.tree.leaves_with_path(_measured(stats, values))
    for (path, leaf), mean in zip(leaves, jax.tree.leaves(stats.mean), strict=True):
        if shape is None:
            shape = leaf.shape[: max(leaf.ndim - mean.ndim, 0)]
        if leaf.shape != (*shape, *mean.shape):
            name = checks.leaf_name("values", path)
            raise ValueError(f"{name} has shape {leaf.shape}, but the statistics need {(*shape, *mean.shape)}.")
    return shape

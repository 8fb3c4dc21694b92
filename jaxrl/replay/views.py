"""Other arrangements of time-first data: shifted columns, and padded sequences.

Both take `episode_ids`, `[T]` or `[T, B]`, such as `rollout.episode_ids`. An episode ends wherever its id changes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays import select
from jaxrl.core import validate
from jaxrl.core.record import Record
from jaxrl.core.types import Array, ArrayLike, PyTree
from jaxrl.messages import names


class Padded(Record):
    """`N` sequences, padded with zeros on the right.

    Attributes:
        data: [max_length, N, ...]
        mask: [max_length, N] false on padding.
        lengths: [N] 0 for a sequence that is all padding.
        memory: [N, ...] of each sequence's first step.
        complete: False if `count` was too small, so that steps were left out.
    """

    data: PyTree
    mask: Array
    lengths: Array
    memory: PyTree
    complete: Array


def view(
    data: PyTree,
    shifts: int | Sequence[int],
    *,
    episode_ids: ArrayLike | None = None,
    every: int = 1,
    fill: str = "zeros",
) -> PyTree:
    """`data[t + shift]` for each step t, never from another episode. Several shifts go on an axis after `episode_ids`'.

    A shift of -1 gives the previous action or reward, and `range(-3, 1)` a stack of four frames. On an episode's T + 1
    observations, 1 gives the successors.

    Args:
        episode_ids: By default, all of the data is one episode.
        every: Only for t = 0, every, 2 every, and so on.
        fill: Outside the episode, "zeros", or "repeat" for its nearest row.

    Example:
        >>> view(jnp.array([5, 6, 7]), range(-1, 1)).tolist()
        [[0, 5], [5, 6], [6, 7]]
    """
    repeats = names.look_up("fill", fill, {"zeros": False, "repeat": True})
    offsets = np.asarray(shifts)
    if offsets.ndim > 1 or offsets.size == 0 or offsets.dtype.kind != "i":
        raise TypeError(f"shifts must be a whole number, or a list or range of them, but is {shifts!r}.")
    if episode_ids is None:
        episode_ids = jnp.zeros(validate.leading_axes("data", data), jnp.int32)
    first, last, time = (x[:: validate.count("every", every), ..., None] for x in _bounds(data, episode_ids))
    wanted = time + offsets.ravel()
    nearest = jnp.clip(wanted, first, last)
    index = (nearest, jnp.arange(nearest.shape[1])[:, None]) if nearest.ndim == 3 else (nearest,)
    values = jax.tree.map(lambda x: jnp.asarray(x)[index], data)
    if not repeats:
        values = select(wanted == nearest, values, jax.tree.map(jnp.zeros_like, values))
    return values if offsets.ndim else jax.tree.map(lambda x: x.squeeze(nearest.ndim - 1), values)


def pad_sequences(
    data: PyTree,
    *,
    episode_ids: ArrayLike,
    max_length: int,
    memory: PyTree = None,
    valid: ArrayLike | None = None,
    count: int | None = None,
) -> Padded:
    """Cut the data where an episode ends and after each `max_length` steps of one, environment by environment.

    Args:
        memory: The recurrent state that each step began with.
        valid: A rollout's. Sequences that begin with a padding step are left out.
        count: How many sequences to give. By default as many as there are, which cannot be known inside `jit`; there
            it is one for each step.

    Example:
        >>> pad_sequences(jnp.arange(6), episode_ids=[1, 1, 5, 5, 5, 5], max_length=3).data.T.tolist()
        [[0, 1, 0], [2, 3, 4], [5, 0, 0]]
    """
    max_length = validate.count("max_length", max_length)
    first, last, time = _bounds({"data": data, "memory": memory, "valid": valid}, episode_ids)

    def in_line(leaf: ArrayLike) -> Array:
        array = jnp.moveaxis(jnp.asarray(leaf), 0, first.ndim - 1)
        return array.reshape(first.size, *array.shape[first.ndim :])

    begins, sizes = in_line((time - first) % max_length == 0), in_line(jnp.minimum(last - time + 1, max_length))
    if valid is not None:
        begins &= in_line(valid).astype(bool)
    if count is None:
        count = begins.size if isinstance(begins, jax.core.Tracer) else max(int(begins.sum()), 1)
    (starts,) = jnp.nonzero(begins, size=validate.count("count", count), fill_value=-1)
    lengths = jnp.where(starts >= 0, sizes[starts], 0)
    steps = jnp.arange(max_length)[:, None]

    def taken(tree: PyTree, rows: Array, mask: Array) -> PyTree:
        values = jax.tree.map(lambda leaf: in_line(leaf)[rows], tree)
        return select(mask, values, jax.tree.map(jnp.zeros_like, values))

    return Padded(
        data=taken(data, starts + steps, steps < lengths),
        mask=steps < lengths,
        lengths=lengths,
        memory=taken(memory, starts, starts >= 0),
        complete=begins.sum() <= count,
    )


def _bounds(data: PyTree, episode_ids: ArrayLike) -> tuple[Array, Array, Array]:
    """For each step, the times of its episode's first and last steps, and its own."""
    ids = validate.integers("episode_ids", episode_ids)
    if ids.ndim not in (1, 2) or ids.size == 0 or validate.leading_axes("data", data, axes=ids.ndim) != ids.shape:
        raise ValueError(f"episode_ids has shape {ids.shape}, but should be the data's [T] or [T, B].")
    time = jnp.indices(ids.shape)[0]
    first = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 0), time, 0))
    last = jax.lax.cummin(jnp.where(ids != jnp.roll(ids, -1, 0), time, len(ids) - 1), reverse=True)
    return first, last, time

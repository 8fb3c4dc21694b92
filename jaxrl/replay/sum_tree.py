"""A sum tree in one immutable array: set leaves, and find them by cumulative mass, in logarithmic time.

The array's layout is private; use these functions.

Example:
    >>> tree = update(init(3), jnp.array([0, 2]), jnp.array([1.0, 3.0]))
    >>> float(total(tree)), find(tree, jnp.array([0.5, 1.5])).tolist()
    (4.0, [0, 2])
"""

import jax.numpy as jnp
from jax import lax

from jaxrl.arrays import nan_unless
from jaxrl.core import validate
from jaxrl.core.types import Array, ArrayLike

__all__ = ["find", "get", "init", "total", "update"]

# A heap: node i has the children _FAN * i + 1 and on. The leaves come last, and then a fixed number of zeros, so that
# the last leaf has whole siblings and the array's length still tells the capacity.
_FAN = 4
_SPARE = _FAN - 1


def init(capacity: int) -> Array:
    """A tree of `capacity` leaves, all 0."""
    capacity = validate.count("capacity", capacity)
    return jnp.zeros(_nodes_above(_depth_for(capacity)) + capacity + _SPARE, jnp.float32)


def total(tree: Array) -> Array:
    """The sum of all leaves."""
    _layout(tree)
    return tree[0]


def get(tree: Array, indices: ArrayLike) -> Array:
    """The leaves at `indices`; NaN for an index out of range."""
    _, start, capacity = _layout(tree)
    index = validate.integers("indices", indices).astype(jnp.int32)
    return nan_unless((index >= 0) & (index < capacity), tree[start + jnp.clip(index, 0, capacity - 1)])


def update(tree: Array, indices: ArrayLike, values: ArrayLike) -> Array:
    """Set the leaves at `indices`. Of repeated indices the last wins.

    An entry is skipped if its index is out of range, or if its value is negative, infinite or NaN.
    """
    depth, start, capacity = _layout(tree)
    index, value = validate.same_shape(indices=validate.integers("indices", indices), values=values)
    index, value = index.ravel().astype(jnp.int32), value.ravel().astype(tree.dtype)
    if index.size == 0:
        return tree
    if index.size > 2**24:
        raise ValueError(f"indices has {index.size} entries, but one update takes at most {2**24}; split it.")
    usable = (index >= 0) & (index < capacity) & jnp.isfinite(value) & (value >= 0)
    nodes = jnp.where(usable, start + index, len(tree))

    # A scatter leaves open which of two writes to one place survives. So each leaf first notes the position of
    # its last write, and then all writes to it carry that one's value.
    tree = tree.at[nodes].set(0.0, mode="drop").at[nodes].max(jnp.arange(index.size, dtype=tree.dtype), mode="drop")
    winners = tree.at[nodes].get(mode="fill", fill_value=0.0).astype(jnp.int32)
    tree = tree.at[nodes].set(value[winners], mode="drop")

    def ascend(level: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tree, parents = carry[0], (carry[1] - 1) // _FAN
        # Sum the children again: adding deltas drifts in float32.
        return tree.at[parents].set(sum(_children(tree, parents)), mode="promise_in_bounds"), parents

    # Near the root most nodes have changed, and summing whole levels is quicker than finding those.
    whole = max(min(_depth_for(index.size) + 1, depth - 1), 0)
    tree, _ = lax.fori_loop(0, depth - whole, ascend, (tree, jnp.where(usable, nodes, start)))
    return lax.dynamic_update_slice(tree, _sums_above(tree[_nodes_above(whole) : _nodes_above(whole + 1)]), (0,))


def find(tree: Array, masses: ArrayLike) -> Array:
    """For each mass from 0 to the total, the first leaf whose cumulative sum exceeds it.

    A leaf of 0 is never found: masses at or past either end give the first or last positive leaf. The result is -1
    if the tree is empty or the mass is NaN.
    """
    depth, start, _ = _layout(tree)
    wanted = jnp.asarray(masses, tree.dtype)

    def descend(level: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nodes, remaining = carry
        # Take the last positive child that starts at or before the mass. Rounding then cannot lead to an empty one.
        chosen, skipped, before = jnp.zeros_like(nodes), jnp.zeros_like(wanted), jnp.zeros_like(wanted)
        for position, child in enumerate(_children(tree, nodes)):
            take = (child > 0) & (before <= remaining)
            chosen, skipped = jnp.where(take, position, chosen), jnp.where(take, before, skipped)
            before += child
        return _FAN * nodes + 1 + chosen, remaining - skipped

    # Every read of the tree is in the loop or before it. XLA repeats later ones in each user of the result, and
    # then copies the tree so that an update cannot overtake them.
    begin = jnp.zeros(wanted.shape, jnp.int32), nan_unless(tree[0] > 0, jnp.maximum(wanted, 0.0))
    nodes, remaining = lax.fori_loop(0, depth, descend, begin)
    return jnp.where(jnp.isnan(remaining), -1, nodes - start)


def leaves(tree: Array) -> Array:
    return tree[_layout(tree)[1] : -_SPARE]


def from_leaves(values: Array) -> Array:
    """The tree that `update` would make of these leaves, to the last bit."""
    level = jnp.pad(values, (0, _FAN ** _depth_for(len(values)) - len(values)))
    return jnp.concatenate([_sums_above(level), values, jnp.zeros(_SPARE, values.dtype)])


def _sums_above(level: Array) -> Array:
    """All nodes above a whole level, from the root on."""
    sums = level[:0]
    while len(level) > 1:
        level = sum(level.reshape(-1, _FAN).T, jnp.zeros((), level.dtype))
        sums = jnp.concatenate([level, sums])
    return sums


def _children(tree: Array, nodes: Array) -> list[Array]:
    """Read as one slice for each node, which is quicker than as separate numbers."""
    axes = lax.GatherDimensionNumbers(offset_dims=(nodes.ndim,), collapsed_slice_dims=(), start_index_map=(0,))
    return list(jnp.moveaxis(lax.gather(tree, _FAN * nodes[..., None] + 1, axes, (_FAN,), mode="clip"), -1, 0))


def _depth_for(capacity: int) -> int:
    depth = 0
    while _FAN**depth < capacity:
        depth += 1
    return depth


def _nodes_above(depth: int) -> int:
    return (_FAN**depth - 1) // (_FAN - 1)


def _layout(tree: Array) -> tuple[int, int, int]:
    """The depth of the leaves, where they start, and how many there are."""
    if jnp.ndim(tree) != 1:
        raise ValueError(f"tree has shape {jnp.shape(tree)}, but a sum tree is flat; use vmap for several trees.")
    depth = 0
    while _nodes_above(depth + 1) < len(tree) - _SPARE:
        depth += 1
    return depth, _nodes_above(depth), len(tree) - _SPARE - _nodes_above(depth)

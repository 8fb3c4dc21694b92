"""Restoring observations and actions that were stored as one vector for each step."""

import functools
import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatdim

from jaxrl import spaces
from jaxrl.core.types import PyTree

KeyOrder: TypeAlias = Literal["sorted", "declared"]


def unflattened(
    name: str, space: Space, value: PyTree, *, allow_one_hot: bool, key_order: KeyOrder | None = None
) -> PyTree:
    """`value` with the structure of its space. Whatever is not an array of flat rows is left as it is.

    RLlib joins the parts of a Dict in sorted key order, and Gymnasium in declared order. Where those differ,
    `key_order` is needed unless the values fit only one.
    """
    restore = functools.partial(unflattened, name, allow_one_hot=allow_one_hot, key_order=key_order)
    if isinstance(space, Dict) and isinstance(value, dict) and set(value) == set(space.spaces):
        return {key: restore(space[key], part) for key, part in value.items()}
    if isinstance(space, Tuple) and isinstance(value, tuple) and len(value) == len(space):
        return tuple(map(restore, space, value))
    if not isinstance(value, np.ndarray) or value.shape[1:] == space.shape:
        return value
    parts, structure = spaces.innermost(space)
    leaves: list[Space] = [leaf for _, leaf in parts]
    plain_width = sum(math.prod(leaf.shape or ()) for leaf in leaves)
    is_one_hot = allow_one_hot and value.shape[1:] == (flatdim(space),) and flatdim(space) > plain_width
    is_flat = isinstance(space, Dict | Tuple) or (allow_one_hot and value.ndim == 2)
    if not is_one_hot and not (is_flat and math.prod(value.shape[1:]) == plain_width):
        return value

    rows, in_sorted_order = value.reshape(len(value), -1), list(range(len(leaves)))
    declared = list(_declared_order(space, structure.unflatten(in_sorted_order)))
    orders = {"sorted": in_sorted_order, "declared": declared}
    if key_order or declared == in_sorted_order:
        orders = {"only": orders[key_order or "sorted"]}
    splits = {key: split for key, order in orders.items() if (split := _split(rows, leaves, order, is_one_hot))}
    if not splits:
        raise ValueError(f"{name} has as many columns as {space} when flattened, but its categories are not one-hot.")
    fitting = [split for split in splits.values() if len(splits) == 1 or all(map(_fits, leaves, split))]
    if len(fitting) != 1:
        raise ValueError(
            f"{name} are flattened, and {space} does not declare its keys in sorted order. Say which order they have, "
            'with jaxrl.data.unflatten(episodes, env.spec, key_order=...) or --key-order: "sorted" if RLlib flattened '
            'them, or "declared" if Gymnasium did.'
        )
    return structure.unflatten(fitting[0])


def _declared_order(space: Space, indices: PyTree) -> Iterator[int]:
    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _declared_order(part, indices[key])
    else:
        yield indices


def _split(rows: np.ndarray, leaves: list[Space], order: list[int], is_one_hot: bool) -> list[np.ndarray] | None:
    """The columns of each leaf, if they are stored in this order; `None` if a category then is not one-hot."""
    found, start = {}, 0
    for index in order:
        leaf, shape = leaves[index], leaves[index].shape or ()
        width = flatdim(leaf) if is_one_hot else math.prod(shape)
        columns, start = rows[:, start : start + width], start + width
        if is_one_hot and isinstance(leaf, Discrete | MultiDiscrete):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)
            codes = np.split(columns, np.cumsum(sizes)[:-1], axis=1)
            if any((np.count_nonzero(code, axis=1) != 1).any() or (code.max(1) != 1).any() for code in codes):
                return None
            columns = np.stack([code.argmax(1) for code in codes], axis=1) + np.ravel(leaf.start)
        found[index] = columns.reshape(len(rows), *shape)
    return [found[index] for index in range(len(leaves))]


def _fits(leaf: Space, values: np.ndarray) -> bool:
    if isinstance(leaf, Box):
        return bool(np.allclose(values, np.clip(values, leaf.low, leaf.high)))
    return bool((values == np.round(values.astype(float))).all())

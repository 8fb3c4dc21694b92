"""Bringing a pytree of small arrays to the host. Each array costs a transfer, so they travel end to end."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import Array, PyTree


def packed(tree: PyTree) -> dict[str, Array]:
    """One vector for all leaves of four bytes, and one for each other dtype."""
    groups: dict[str, list[Array]] = {}
    for leaf in map(jnp.ravel, jax.tree.leaves(tree)):
        groups.setdefault(group := _group(leaf.dtype), []).append(leaf.view(group))
    return {group: jnp.concatenate(leaves) for group, leaves in groups.items()}


class Layout:
    """Where `packed` puts the leaves of a pytree with these shapes and dtypes."""

    def __init__(self, form: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(form)
        self._places, ends = [], dict[str, int]()
        for leaf in leaves:
            begin = ends.get(group := _group(leaf.dtype), 0)
            ends[group] = begin + math.prod(leaf.shape)
            self._places.append((group, slice(begin, ends[group]), leaf.dtype, leaf.shape))

    def leaves(self, parcel: dict[str, np.ndarray], count: int | None = None) -> list[np.ndarray]:
        """The first `count` of them, as views. Parcels that are stacked give stacked leaves."""
        return [
            (part := parcel[group][..., place]).view(dtype).reshape(part.shape[:-1] + shape)
            for group, place, dtype, shape in self._places[:count]
        ]

    def tree(self, parcel: dict[str, np.ndarray]) -> PyTree:
        structure: Any = self._structure
        return structure.unflatten(self.leaves(parcel))


def _group(dtype: np.dtype) -> str:
    return "int32" if dtype.itemsize == 4 else dtype.name

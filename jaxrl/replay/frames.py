"""Observations in rows, with each frame of a stack stored once.

A row holds an observation's newest frame, and the rows before it hold the rest. An episode's first observation brings
all of its own frames, so it does not matter how the environment pads them, or whether it clears them at all.
"""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, PyTree
from jaxrl.replay import storage

# From a range of shifts to the [shifts, ...] rows that lie so far after some observations' own.
RowsAt: TypeAlias = Callable[[range], Array]


class Stacks(Record):
    """For each leaf of an observation, the axis that it stacks frames along (`None` if it does not) and their count."""

    axes: tuple[int | None, ...] = static()
    depths: tuple[int, ...] = static()

    @classmethod
    def of(cls, obs: PyTree, stack_axes: PyTree) -> Self:
        structure: Any = jax.tree.structure(obs)
        leaves = jax.tree.leaves(obs)
        given = [None] * len(leaves) if stack_axes is None else structure.flatten_up_to(stack_axes)
        axes = []
        for leaf, axis in zip(leaves, given, strict=True):
            if axis is not None and not -jnp.ndim(leaf) <= axis < jnp.ndim(leaf):
                raise ValueError(f"stack_axes has {axis} for a part of obs with the shape {jnp.shape(leaf)}.")
            axes.append(None if axis is None else axis % jnp.ndim(leaf))
        depths = (1 if axis is None else jnp.shape(leaf)[axis] for leaf, axis in zip(leaves, axes, strict=True))
        return cls(axes=tuple(axes), depths=tuple(depths))

    @property
    def depth(self) -> int:
        """The most rows that one observation spans."""
        return max(self.depths, default=1)

    def allocate(self, obs: PyTree, rows: int) -> PyTree:
        frame = self._map(lambda name, axis, depth, leaf: _frames(leaf, axis, batch_axes=0)[0], obs)
        return storage.allocate(frame, rows)

    def write(self, columns: PyTree, rows_at: RowsAt, obs: PyTree, next_obs: PyTree) -> PyTree:
        """Store `[T, B, ...]` steps. A row that neighbouring steps share is written several times with one value."""
        validate.same_leaves(obs=obs, next_obs=next_obs)
        validate.same_structure(**{"obs": obs, "the buffer's example": columns})

        def put(name: str, axis: int | None, depth: int, column: Array, now: Array, after: Array) -> Array:
            frames = jnp.concatenate([_frames(now, axis, batch_axes=2), _frames(after, axis, batch_axes=2)[-1:]])
            return storage.write(name, column, rows_at(range(1 - depth, 2)), frames)

        return self._map(put, columns, obs, next_obs)

    def read(self, columns: PyTree, rows_at: RowsAt) -> PyTree:
        """Observations, with the batch axes of the rows."""

        def get(name: str, axis: int | None, depth: int, column: Array) -> Array:
            rows = rows_at(range(1 - depth, 1))
            frames = storage.read(column, rows)
            return frames[0] if axis is None else jnp.moveaxis(frames, 0, axis + rows.ndim - 1)

        return self._map(get, columns)

    def stacked(self, obs: PyTree) -> PyTree:
        """For each leaf, whether it is a stack."""
        return self._map(lambda name, axis, depth, leaf: axis is not None, obs)

    def _map(self, function: Callable[..., PyTree], tree: PyTree, *others: PyTree) -> PyTree:
        layouts = zip(self.axes, self.depths, strict=True)
        return jax.tree.map_with_path(
            lambda path, *leaves: function(validate.leaf_name("obs", path), *next(layouts), *leaves), tree, *others
        )


def _frames(leaf: Array, axis: int | None, *, batch_axes: int) -> Array:
    """The leaf with its frames on a first axis."""
    return jnp.asarray(leaf)[None] if axis is None else jnp.moveaxis(leaf, batch_axes + axis, 0)

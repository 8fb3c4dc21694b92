"""Rows of a pytree, in preallocated arrays."""

import jax
import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.types import Array, PyTree


def allocate(example: PyTree, rows: int) -> PyTree:
    """Room for `rows` items like `example`."""
    return jax.tree.map(lambda leaf: jnp.zeros((rows, *jnp.shape(leaf)), jnp.asarray(leaf).dtype), example)


def write(name: str, columns: PyTree, rows: Array, items: PyTree) -> PyTree:
    """Put `items`, whose leading axes are those of `rows`, at those rows. Rows past the end are skipped."""
    validate.same_structure(**{name: items, "the buffer's example": columns})

    def put(path: tuple[object, ...], column: Array, leaf: Array) -> Array:
        values, shape = jnp.asarray(leaf), (*rows.shape, *column.shape[1:])
        if values.shape != shape or values.dtype != column.dtype:
            raise ValueError(
                f"{validate.leaf_name(name, path)} has shape {values.shape} and dtype {values.dtype}, but the buffer "
                f"was made for shape {shape} and dtype {column.dtype}."
            )
        return column.at[several(rows)].set(several(values), mode="drop", wrap_negative_indices=False)

    def several(array: Array) -> Array:
        # XLA turns a scatter of one row into a slice update, repeats that in its readers, and copies the column.
        return jnp.stack([array, array]) if rows.size == 1 else array

    return jax.tree.map_with_path(put, columns, items)


def read(columns: PyTree, rows: Array) -> PyTree:
    """The items at `rows`, which must be in range."""
    return jax.tree.map(lambda c: c.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), columns)


def last_only(rows: Array, end: int) -> Array:
    """The rows, with all but the last of equal ones set to `end`. A scatter leaves open which of those is kept."""
    flat = rows.ravel()
    ranked = jnp.argsort(flat, stable=True)
    is_last = flat[ranked] != jnp.append(flat[ranked][1:], end)
    return flat.at[ranked].set(jnp.where(is_last, flat[ranked], end), unique_indices=True).reshape(rows.shape)

"""Gymnasium spaces as seen from JAX.

A value of a `Dict` or `Tuple` space is a pytree of the same form, with one array for each innermost space.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from jaxrl.core import checks
from jaxrl.core.types import Array, PyTree

_LEAF_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)


@jax.tree_util.register_static
class Spec:
    """What an agent needs to know of an environment. It is static under `jit`, and equal spaces share a compilation.

    Example:
        >>> Spec(observation_space=Box(-1.0, 1.0, (3,)), action_space=Discrete(2)).num_envs
        1
    """

    def __init__(self, *, observation_space: Space, action_space: Space, num_envs: int = 1) -> None:
        self._spaces = (observation_space, action_space)
        self._num_envs = checks.count("num_envs", num_envs)
        # Gymnasium's spaces cannot be hashed, and their equality has a tolerance.
        self._identity = (
            _identity("observation_space", observation_space),
            _identity("action_space", action_space),
            self._num_envs,
        )

    @property
    def observation_space(self) -> Space:
        return self._spaces[0]

    @property
    def action_space(self) -> Space:
        return self._spaces[1]

    @property
    def num_envs(self) -> int:
        return self._num_envs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        spaces = f"observation_space={self.observation_space}, action_space={self.action_space}"
        return f"Spec({spaces}, num_envs={self.num_envs})"


def _identity(name: str, space: Space) -> tuple[Any, ...]:
    leaves, structure = innermost(space)
    described = []
    for path, leaf in leaves:
        if not isinstance(leaf, _LEAF_SPACES):
            raise TypeError(
                f"{checks.leaf_name(name, path)} is {leaf!r}; use Gymnasium's Box, Discrete, MultiDiscrete or "
                "MultiBinary, nested in Dict and Tuple as you like."
            )
        limits = [getattr(leaf, field, 0) for field in ("low", "high", "n", "nvec", "start")]
        described.append((type(leaf), leaf.shape, leaf.dtype, *(np.asarray(limit).tobytes() for limit in limits)))
    return structure, tuple(described)


def as_tree(space: Space) -> PyTree:
    """The space as a pytree of its innermost spaces."""
    if isinstance(space, Dict):
        return {key: as_tree(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(as_tree(part) for part in space.spaces)
    return space


def innermost(space: Space) -> tuple[list[tuple[Any, Any]], Any]:
    """Each innermost space with its path, and the structure that holds them."""
    return jax.tree.flatten_with_path(as_tree(space))


def map_leaves(function: Callable[..., Any], space: Space, *values: PyTree) -> PyTree:
    """Call `function(innermost_space, *its_values)` throughout a space."""
    return jax.tree.map(function, as_tree(space), *values)


def dtype_of(space: Any) -> np.dtype:
    """The dtype in which JAX holds the values of an innermost space."""
    return jax.dtypes.canonicalize_dtype(space.dtype)


def zeros(space: Space, batch_shape: tuple[int, ...] = ()) -> PyTree:
    """A value with the space's shapes and dtypes."""
    return map_leaves(lambda leaf: jnp.zeros((*batch_shape, *leaf.shape), dtype_of(leaf)), space)


def conform(name: str, space: Space, value: PyTree, *, batched: bool = True) -> tuple[PyTree, tuple[int, ...]]:
    """`value` in the space's dtypes, and the shape of its batch axes. A misfit is an error that names the key."""
    leaves, structure = innermost(space)
    try:
        parts = structure.flatten_up_to(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} does not have the keys and nesting of its space, {space}: {error}") from None

    arrays: list[Array] = []
    batch_shape: tuple[int, ...] | None = None if batched else ()
    for (path, leaf), part in zip(leaves, parts, strict=True):
        array, where = jnp.asarray(part), checks.leaf_name(name, path)
        if batch_shape is None:
            batch_shape = array.shape[: max(array.ndim - len(leaf.shape), 0)]
        if array.shape != (*batch_shape, *leaf.shape):
            raise ValueError(f"{where} has shape {array.shape}, but {leaf} needs {(*batch_shape, *leaf.shape)}.")
        if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"{where} has dtype {array.dtype}, but {leaf} holds whole numbers.")
        arrays.append(jax.lax.convert_element_type(array, dtype_of(leaf)))
    return structure.unflatten(arrays), batch_shape or ()

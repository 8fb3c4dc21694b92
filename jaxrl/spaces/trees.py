"""Gymnasium spaces as seen from JAX.

A value of a `Dict` or `Tuple` space is a pytree of the same form, with one array for each innermost space.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from jaxrl.core import validate
from jaxrl.core.types import Array, PyTree
from jaxrl.messages import names
from jaxrl.spaces.plain import LEAF_SPACES, dotted_keys, stack_axis, unpack, without

LeafSpace: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary
_LIMITS = ("low", "high", "n", "nvec", "start")
_DEEPEST = 50


@jax.tree_util.register_static
class Spec:
    """What an agent needs to know of an environment. It is static under `jit`, and equal spaces share a compilation.

    Example:
        >>> Spec(observation_space=Box(-1.0, 1.0, (3,)), action_space=Discrete(2)).num_envs
        1
    """

    def __init__(self, *, observation_space: Space, action_space: Space, num_envs: int = 1) -> None:
        self._spaces = (observation_space, action_space)
        self._num_envs = validate.size("num_envs", num_envs)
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

    def resized(self, num_envs: int) -> "Spec":
        """The same spaces, for another number of environments."""
        return Spec(observation_space=self.observation_space, action_space=self.action_space, num_envs=num_envs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        spaces = f"observation_space={self.observation_space}, action_space={self.action_space}"
        return f"Spec({spaces}, num_envs={self.num_envs})"


def check_spec(spec: object) -> Spec:
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must be a jaxrl.Spec, such as env.spec, but is a {type(spec).__name__}.")
    return spec


class HasSpec:
    """An environment that reads its spaces from a `Spec`, since spaces themselves cannot be static fields."""

    spec: Spec

    @property
    def num_envs(self) -> int:
        return self.spec.num_envs

    @property
    def observation_space(self) -> Space:
        """Of one instance."""
        return self.spec.observation_space

    @property
    def action_space(self) -> Space:
        """Of one instance."""
        return self.spec.action_space


def _identity(name: str, space: Space) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten_with_path(as_tree(space, name))
    if not leaves:
        raise TypeError(f"{name} is {space!r}, which holds nothing.")
    described = []
    for path, leaf in leaves:
        if not isinstance(leaf, LEAF_SPACES):
            advice = _how_to_drop(space) if name == "observation_space" else ""
            raise TypeError(
                f"{validate.leaf_name(name, path)} is {leaf!r}; use Gymnasium's Box, Discrete, MultiDiscrete or "
                f"MultiBinary, nested in Dict and Tuple as you like.{advice}"
            )
        limits = [getattr(leaf, field, 0) for field in (*_LIMITS, "axis")]
        described.append((type(leaf), leaf.shape, leaf.dtype, *(np.asarray(limit).tobytes() for limit in limits)))
    return structure, tuple(described)


def _how_to_drop(space: Space) -> str:
    """The setting that leaves out every part that no network reads, if something would be left."""

    def unreadable(part: Space, prefix: str) -> list[str]:
        if isinstance(part, Dict):
            return [key for name, inner in part.spaces.items() for key in unreadable(inner, f"{prefix}{name}.")]
        return [] if all(isinstance(leaf, LEAF_SPACES) for _, leaf in innermost(part)[0]) else [prefix[:-1]]

    keys = unreadable(space, "")
    if not isinstance(space, Dict) or not innermost(without(space, keys))[0]:
        return ""
    return f" Or leave it out, with drop_keys={keys} or --drop-keys {' '.join(keys)}."


def as_tree(space: Space, name: str = "the space") -> PyTree:
    """The space as a pytree of its innermost spaces."""

    def tree(part: Space, path: tuple[object, ...]) -> PyTree:
        if len(path) > _DEEPEST:
            raise ValueError(f"{name} is nested more than {_DEEPEST} levels deep; flatten it.")
        if isinstance(part, Tuple):
            return tuple(tree(inner, (*path, place)) for place, inner in enumerate(part.spaces))
        if not isinstance(part, Dict):
            return part
        try:
            sorted(part.spaces)
        except TypeError:
            where = name + "".join(f"[{key!r}]" for key in path)
            raise TypeError(f"{where} has the keys {list(part)}, which JAX cannot sort; make them all text.") from None
        return {key: tree(inner, (*path, key)) for key, inner in part.spaces.items()}

    return tree(space, ())


def from_tree(tree: PyTree) -> Space:
    """The inverse of `as_tree`."""
    if isinstance(tree, dict):
        return Dict({key: from_tree(part) for key, part in tree.items()})
    return Tuple(map(from_tree, tree)) if isinstance(tree, tuple | list) else tree


def innermost(space: Space) -> tuple[list[tuple[jax.tree_util.KeyPath, Any]], Any]:
    """Each innermost space with its path, and the structure that holds them."""
    return jax.tree.flatten_with_path(as_tree(space))


def map_leaves(function: Callable[..., object], space: Space, *values: PyTree) -> PyTree:
    """Call `function(innermost_space, *its_values)` throughout a space."""
    return jax.tree.map(function, as_tree(space), *values)


def dtype_of(space: Space) -> np.dtype:
    """The dtype in which JAX holds the values of an innermost space."""
    return jax.dtypes.canonicalize_dtype(space.dtype)


def zeros(space: Space, batch_shape: tuple[int, ...] = ()) -> PyTree:
    """A value with the space's shapes and dtypes."""
    return map_leaves(lambda leaf: jnp.zeros((*batch_shape, *leaf.shape), dtype_of(leaf)), space)


def are_alike(first: Space, second: Space) -> bool:
    """Whether two spaces are equal but for their dtypes and rounding."""
    (ours, structure), (theirs, other) = innermost(first), innermost(second)

    def match(a: LeafSpace, b: LeafSpace) -> bool:
        if a.shape != b.shape or not any(isinstance(a, kind) and isinstance(b, kind) for kind in LEAF_SPACES):
            return False
        ours, theirs = ([np.clip(np.float64(getattr(x, name, 0)), -1e30, 1e30) for name in _LIMITS] for x in (a, b))
        return all(map(np.allclose, ours, theirs))

    return structure == other and all(match(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True))


def stack_depth(space: Space) -> int:
    """The most frames that a part of the space stacks; 1 if none does."""
    return max(1 if (axis := stack_axis(leaf)) is None else leaf.shape[axis] for _, leaf in innermost(space)[0])


def dropping(space: Space, keys: Sequence[str]) -> Space:
    """An observation space `without` these keys, which it must have."""
    if keys and not isinstance(space, Dict):
        raise ValueError(f"drop_keys needs a Dict observation, but it is {space}.")
    for key in keys:
        names.look_up("drop_keys key", key, dict.fromkeys(dotted_keys(space)))
    kept = without(space, keys)
    if keys and not innermost(kept)[0]:
        raise ValueError(f"drop_keys is {list(keys)}, which leaves nothing to observe.")
    return kept


def conform(
    name: str,
    space: Space,
    value: PyTree,
    *,
    batched: bool = True,
    may_be_floats: Callable[[Space], bool] = lambda leaf: False,
) -> tuple[PyTree, tuple[int, ...]]:
    """`value` in the space's dtypes, and the shape of its batch axes. A misfit is an error that names the key.

    Floats pass unchanged for an integer space that `may_be_floats`.
    """
    arrays: list[Array] = []
    batch_shape: tuple[int, ...] | None = None if batched else ()
    for where, leaf, part in unpack(name, space, value):
        array = jnp.asarray(part)
        if batch_shape is None:
            batch_shape = array.shape[: max(array.ndim - len(leaf.shape), 0)]
        if array.shape != (*batch_shape, *leaf.shape):
            raise ValueError(f"{where} has shape {array.shape}, but {leaf} needs {(*batch_shape, *leaf.shape)}.")
        if not jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(leaf.dtype, jnp.floating):
            array = jax.lax.convert_element_type(array, dtype_of(leaf))
        elif not may_be_floats(leaf):
            raise TypeError(f"{where} has dtype {array.dtype}, but {leaf} holds whole numbers.")
        arrays.append(array)
    return innermost(space)[1].unflatten(arrays), batch_shape or ()

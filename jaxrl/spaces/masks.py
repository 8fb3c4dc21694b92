"""Invalid-action masks, which a `Dict` observation carries under the key "action_mask".

A `Discrete(n)` action has n flags, not 0 for the actions that are allowed. A `MultiDiscrete` one has the flags of its
parts end to end, or else a joint mask, with an axis for each part and so a flag for each combination. For nested
actions the mask is nested in the same way, and may leave parts out. In a team, each member's observation may have its
own instead.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from jaxrl.core import validate
from jaxrl.core.types import Array, PyTree
from jaxrl.spaces import plain, teams, trees
from jaxrl.spaces.plain import sizes_of
from jaxrl.spaces.trees import Spec

KEY = plain.MASK_KEY


def present(spec: Spec) -> bool:
    return _holds_one(spec.observation_space) or bool(_members_with_one(spec))


def is_touched(spec: Spec, key: str) -> bool:
    """Whether a dotted key, as `plain.without` takes them, names a mask, a part of one, or what holds one."""
    first, *rest = key.split(".")
    return first == KEY or (first in _members_with_one(spec) and rest[:1] in ([], [KEY]))


def replaced(spec: Spec, tree: PyTree, source: PyTree, change: Callable[[Array], Array] = lambda mask: mask) -> PyTree:
    """An observation or its space, with `change` of the masks of `source` in place of its own."""
    if not present(spec):
        return tree
    members = {name: dict(tree[name]) | {KEY: change(source[name][KEY])} for name in _members_with_one(spec)}
    whole = _updated(tree, members)
    if _holds_one(spec.observation_space):
        whole[KEY] = change(source[KEY])
    return trees.from_tree(whole) if isinstance(tree, Space) else whole


def allowed(spec: Spec, obs: PyTree) -> PyTree:
    """Flags in the form of the action in network units, with `None` for each part that has no mask.

    A joint mask is one flattened array, in place of the tuple that a `MultiDiscrete` action has otherwise.

    Where nothing is allowed, everything is: final observations often have such masks, and they must not make NaN.
    """
    return jax.tree.map(lambda flags: flags | ~flags.any(-1, keepdims=True), _flags(spec, obs))


def is_stuck(spec: Spec, obs: PyTree) -> Array:
    """For each of a batch of observations that have masks, whether a part of the action has no choice left."""
    return jnp.stack([~flags.any(-1) for flags in jax.tree.leaves(_flags(spec, obs))]).any(0)


def refilled(spec: Spec, obs: PyTree) -> PyTree:
    """Observations whose masks allow every choice of a part for which they allowed none. NumPy stays NumPy."""

    def refill(space: PyTree, actions: PyTree, own: PyTree) -> PyTree:
        parts = dict(trees.innermost(actions)[0])
        masks = jax.tree.map_with_path(
            lambda path, leaf, mask: _refilled(parts[path], leaf.shape, mask), trees.as_tree(space[KEY]), own[KEY]
        )
        return own | {KEY: masks}

    if _holds_one(spec.observation_space):
        return refill(spec.observation_space, spec.action_space, obs)
    seen, taken = trees.as_tree(spec.observation_space), trees.as_tree(spec.action_space)
    return _updated(obs, {name: refill(seen[name], taken[name], obs[name]) for name in _members_with_one(spec)})


def check_present(spec: Spec) -> None:
    """For `refilled`, which needs masks that fit the actions."""
    if not present(spec):
        raise ValueError(
            f"allow_empty_mask needs a Dict observation with an {KEY}, but it is {spec.observation_space}."
        )
    jax.eval_shape(lambda: _flags(spec, trees.zeros(spec.observation_space)))


def _refilled(action: Discrete | MultiDiscrete, shape: tuple[int, ...], mask: Array) -> Array:
    xp = mask.__array_namespace__()
    flat = _flattened(mask, shape)
    parts = xp.split(flat, np.cumsum(sizes_of(action))[:-1], axis=-1) if len(shape) == 1 else [flat]
    filled = [xp.where((part != 0).any(-1, keepdims=True), part, xp.ones_like(part)) for part in parts]
    return xp.concatenate(filled, axis=-1).reshape(mask.shape)


def _flattened(mask: Array, shape: tuple[int, ...]) -> Array:
    return mask.reshape((*mask.shape[: mask.ndim - len(shape)], math.prod(shape)))


def _holds_one(space: Space | None) -> bool:
    return isinstance(space, Dict) and KEY in space.spaces


def _updated(team: PyTree, members: dict[teams.Name, PyTree]) -> PyTree:
    parts = teams.by_member(team) | members
    return parts if isinstance(team, Mapping) else tuple(parts.values())


def _members_with_one(spec: Spec) -> list[teams.Name]:
    space = spec.observation_space
    parts = teams.by_member(space.spaces) if isinstance(space, Dict | Tuple) else {}
    return [name for name in teams.members(spec.action_space) if _holds_one(parts.get(name))]


def _flags(spec: Spec, obs: PyTree) -> PyTree:
    space: Any = spec.observation_space
    actions: Any = spec.action_space
    if not (members := _members_with_one(spec)):
        return _own_flags(f"obs[{KEY!r}]", space, actions, obs) if _holds_one(space) else None
    if _holds_one(space):
        raise ValueError(f"obs has an {KEY}, and so has obs[{members[0]!r}]; keep either the team's or its members'.")
    own = {name: _own_flags(f"obs[{name!r}][{KEY!r}]", space[name], actions[name], obs[name]) for name in members}
    return _updated(trees.map_leaves(lambda _: None, actions), own)


def _own_flags(name: str, space: Dict, actions: Space, obs: PyTree) -> PyTree:
    given = {where: (leaf, value) for where, leaf, value in plain.unpack(name, space[KEY], obs[KEY])}

    def flags_of(path: tuple[object, ...], action: Space) -> Array | tuple[Array, ...] | None:
        where = validate.leaf_name(name, path)
        if where not in given or not isinstance(action, Discrete | MultiDiscrete):
            return None
        leaf, value = given.pop(where)
        sizes, flags = sizes_of(action), jnp.asarray(value) != 0
        if len(sizes) > 1 and leaf.shape == sizes:
            return _flattened(flags, sizes)
        if leaf.shape != (sum(sizes),):
            needed = f"({sum(sizes)},), or a joint one of shape {sizes}" if len(sizes) > 1 else sizes
            raise ValueError(f"{where} has shape {leaf.shape}, but {action} needs a mask of shape {needed}.")
        return flags if isinstance(action, Discrete) else tuple(jnp.split(flags, np.cumsum(sizes)[:-1], axis=-1))

    flags = jax.tree.map_with_path(flags_of, trees.as_tree(actions))
    if given:
        raise ValueError(
            f"{next(iter(given))} masks no Discrete or MultiDiscrete part of the actions, {actions}; "
            "nest it as they are nested, or rename the key."
        )
    return flags

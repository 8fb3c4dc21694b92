"""The names and forms under which arrays are stored. They are part of the format, while the layout of states is not.

A name is the path to a leaf, with a few words changed. An optimiser's arrays are named by their role and their weight,
however optax nests them. Priorities are stored without the sum tree above them, and keys as their numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxrl.core.types import Array, PyTree
from jaxrl.replay import sum_tree
from jaxrl.targets import TargetNetwork

_WORDS = {
    "agent": None,
    "collector": None,
    "episodes": "environment",
    "params": "weights",
    "storage": None,
    "optimizer_state": "optimizer",
    "_rounding": "total_reward_rounding",
}
_ROLES = {"mu": "first_moment", "nu": "second_moment", "count": "steps"}


def flatten(tree: PyTree) -> dict[str, Array]:
    return {name: encode(leaf) for name, leaf, encode, _ in _entries(tree)}


def names_of(tree: PyTree) -> list[str]:
    """In the order of its leaves, which need only be shapes."""
    return [name for name, *_ in _entries(tree)]


def unflatten(shapes: PyTree, arrays: Mapping[str, Array | np.ndarray], source: object) -> PyTree:
    """A pytree like `shapes`, which need only hold shapes. Arrays take the width that JAX's x64 mode now gives."""
    expected = jax.eval_shape(flatten, shapes)
    for name in sorted(expected.keys() | arrays.keys()):
        found, needed = (_outline(side.get(name)) for side in (arrays, expected))
        if found.replace("64[", "32[") != needed.replace("64[", "32["):
            raise ValueError(f"{source} has {found} for {name}, but this agent and environment need {needed}.")
    structure: Any = jax.tree.structure(shapes)
    leaves = (decode(jnp.asarray(arrays[name], expected[name].dtype)) for name, _, _, decode in _entries(shapes))
    return structure.unflatten(leaves)


def _outline(array: Array | np.ndarray | jax.ShapeDtypeStruct | None) -> str:
    return "nothing" if array is None else f"{array.dtype}{list(array.shape)}"


def _entries(tree: PyTree) -> list[tuple[str, Array, Callable[..., Array], Callable[..., Array]]]:
    """For each leaf, its name, itself, and the functions to and from its stored form."""
    entries: list[Any] = []
    owners: dict[jax.tree_util.KeyPath, list[object]] = defaultdict(list)
    for path, leaf in _leaves_with_paths(tree):
        name = "/".join(_words(path, owners))
        if name == "replay/sampler/masses":
            entries.append((name, leaf, *(_on_each_device(f, leaf) for f in (sum_tree.leaves, sum_tree.from_leaves))))
        elif jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            entries.append((name, leaf, jax.random.key_data, jax.random.wrap_key_data))
        else:
            entries.append((name, leaf, jnp.asarray, jnp.asarray))
    if len({name for name, *_ in entries}) < len(entries):
        raise ValueError("two arrays of the state would be stored under one name; rename a field of your records.")
    return entries


def _leaves_with_paths(tree: PyTree) -> Iterator[tuple[jax.tree_util.KeyPath, Array]]:
    """A `TargetNetwork` called x is stored as x, its weights, and x_phase."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, TargetNetwork)):
        if isinstance(node, TargetNetwork):
            yield from (((*path, *inner), leaf) for inner, leaf in jax.tree.leaves_with_path(node.params))
            yield (*path[:-1], GetAttrKey(f"{_plain(path[-1])}_phase")), node.phase
        else:
            yield path, node


def _on_each_device(function: Callable[[Array], Array], trees: Array) -> Callable[[Array], Array]:
    return jax.jit(jax.vmap(function) if trees.ndim > 1 else function)


def _words(path: jax.tree_util.KeyPath, owners: dict[jax.tree_util.KeyPath, list[object]]) -> list[str]:
    words: list[str] = []
    for index, key in enumerate(path):
        if words[:2] == ["environment", "state"] or not isinstance(key, GetAttrKey):
            words.append(_plain(key))
        elif word := _WORDS.get(key.name, key.name):
            words.append(word)
        if key == GetAttrKey("optimizer_state"):
            last = max(place for place, later in enumerate(path) if isinstance(later, GetAttrKey))
            role = _ROLES.get(path[last].name, path[last].name)
            # A chain may have two parts in one role. They are numbered in order.
            peers = owners[path[:index], role]
            peers += [path[:last]] * (path[:last] not in peers)
            return [*words, role + f"-{len(peers)}" * (len(peers) > 1), *map(_plain, path[last + 1 :])]
    return words


def _plain(key: object) -> str:
    return quote(jax.tree_util.keystr((key,), simple=True), safe="")

"""Invalid-action masks, which a `Dict` observation carries under the key "action_mask".

A `Discrete(n)` action has n flags, not 0 for the actions that are allowed. A `MultiDiscrete` one has the flags of its
parts end to end. For nested actions the mask is nested in the same way, and may leave parts out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from jaxrl.core import checks, spaces
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, PyTree

KEY = "action_mask"


def present(spec: Spec) -> bool:
    return isinstance(spec.observation_space, Dict) and KEY in spec.observation_space.spaces


def allowed(spec: Spec, obs: PyTree) -> PyTree:
    """Flags in the form of the action in network units, with `None` for each part that has no mask.

    Where nothing is allowed, everything is: final observations often have such masks, and they must not make NaN.
    """
    return jax.tree.map(lambda flags: flags | ~flags.any(-1, keepdims=True), _flags(spec, obs))


def is_stuck(spec: Spec, obs: PyTree) -> Array:
    """For each of a batch of observations that have masks, whether a part of the action has no choice left."""
    return jnp.stack([~flags.any(-1) for flags in jax.tree.leaves(_flags(spec, obs))]).any(0)


def _flags(spec: Spec, obs: Any) -> PyTree:
    if not present(spec):
        return None
    space: Any = spec.observation_space
    name = f"obs[{KEY!r}]"
    given = {where: (leaf, value) for where, leaf, value in spaces.unpack(name, space[KEY], obs[KEY])}

    def flags_of(path: tuple[Any, ...], action: Any) -> Any:
        where = checks.leaf_name(name, path)
        if where not in given or not isinstance(action, Discrete | MultiDiscrete):
            return None
        leaf, value = given.pop(where)
        ends = np.cumsum(action.n if isinstance(action, Discrete) else action.nvec)
        if leaf.shape != (ends[-1],):
            raise ValueError(f"{where} has shape {leaf.shape}, but {action} needs a mask of shape ({ends[-1]},).")
        flags = jnp.asarray(value) != 0
        return flags if isinstance(action, Discrete) else tuple(jnp.split(flags, ends[:-1], axis=-1))

    flags = jax.tree.map_with_path(flags_of, spaces.as_tree(spec.action_space))
    if given:
        raise ValueError(
            f"{next(iter(given))} masks no Discrete or MultiDiscrete part of the actions, {spec.action_space}; "
            "nest it as they are nested, or rename the key."
        )
    return flags

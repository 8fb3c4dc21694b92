"""What an agent asks of its `Spec`."""

import functools

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxrl.core.types import Array, PyTree
from jaxrl.distributions import Categorical, Product
from jaxrl.distributions.discrete import JointCategorical
from jaxrl.spaces import actions, masks, plain, trees
from jaxrl.spaces.trees import Spec


@functools.lru_cache(256)
def action_size(spec: Spec) -> int:
    """The width of an action's `features`: the numbers in a `Box`, or the choices of a `Discrete`."""
    return actions.feature_size(spec.action_space)


def batch_shape(spec: Spec, obs: PyTree) -> tuple[int, ...]:
    """The axes that observations have in front of their space's."""
    _, space, part = plain.unpack("obs", spec.observation_space, obs)[0]
    return np.shape(part)[: max(np.ndim(part) - len(space.shape), 0)]


def box_features(spec: Spec, obs: PyTree) -> Array:
    """[..., F] the numbers in the observations' boxes, in the order of their keys and without an action mask."""
    space, obs = (plain.without(each, (masks.KEY,)) for each in (spec.observation_space, obs))
    obs, shape = trees.conform("obs", space, obs)
    parts = plain.unpack("obs", space, obs)
    boxes = [part.reshape(*shape, actions.size(leaf)) for _, leaf, part in parts if isinstance(leaf, Box)]
    if not boxes:
        raise ValueError(f"this needs the numbers in an observation's boxes, and {space} has none.")
    return jnp.concatenate(boxes, axis=-1).astype(jnp.float32)


def masked(spec: Spec, obs: PyTree, output: PyTree) -> PyTree:
    """A distribution, or Q-values, with the actions that the observations' masks forbid ruled out."""

    def restrict(part: PyTree, flags: PyTree) -> PyTree:
        if flags is None:
            return part
        if isinstance(part, Product):
            return Product(parts=restrict(part.parts, flags))
        if isinstance(part, dict):
            return {key: restrict(part[key], flags[key]) for key in part}
        if isinstance(part, tuple):
            return tuple(map(restrict, part, flags)) if isinstance(flags, tuple) else JointCategorical.of(part, flags)
        return part.replace(mask=flags) if isinstance(part, Categorical) else jnp.where(flags, part, -jnp.inf)

    return restrict(output, masks.allowed(spec, obs))

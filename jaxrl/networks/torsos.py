"""From observations to features."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete

from jaxrl.core import names, spaces
from jaxrl.core.types import Array, PyTree
from jaxrl.networks.matmul import matmul

Module = nn.Module
Activation = str | Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "leaky_relu": jax.nn.leaky_relu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def dense(features: int, *, gain: float | None) -> nn.Module:
    """A linear layer that starts orthogonal with this `gain`, or for `None` uniform within 1 / sqrt(inputs)."""
    uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    kernel_init = uniform if gain is None else nn.initializers.orthogonal(gain)
    return nn.Dense(features, kernel_init=kernel_init, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel))


class MLP(nn.Module):
    """Dense layers of the `hidden` sizes, each followed by the activation."""

    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    orthogonal: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activate = self.activation
        if not callable(activate):
            activate = names.look_up("activation", activate, ACTIVATIONS)
        for size in self.hidden:
            x = activate(dense(size, gain=math.sqrt(2) if self.orthogonal else None)(x))
        return x


def flatten(space: Space, obs: PyTree) -> Array:
    """[B, ...] observations as one [B, D] array: categories one-hot, and full-range bytes scaled to [0, 1]."""

    def encode(leaf: Any, x: Array) -> Array:
        flat = x.reshape(len(x), -1)
        if isinstance(leaf, Discrete | MultiDiscrete):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)
            index = flat.astype(jnp.int32) - np.ravel(leaf.start).astype(np.int32)
            hot = jnp.concatenate([jax.nn.one_hot(index[:, i], int(n)) for i, n in enumerate(sizes)], axis=-1)
            return jnp.where(((index >= 0) & (index < sizes)).all(-1, keepdims=True), hot, jnp.nan)
        is_image = leaf.dtype == np.uint8 and np.all(leaf.high == 255)
        return flat / 255.0 if is_image else flat.astype(jnp.float32)

    return jnp.concatenate(jax.tree.leaves(spaces.map_leaves(encode, space, obs)), axis=-1)

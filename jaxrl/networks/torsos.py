"""Dense layers."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import names
from jaxrl.core.types import Array
from jaxrl.networks import pixels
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


def dense(features: int, *, gain: float | None, name: str | None = None) -> nn.Module:
    """A linear layer that starts orthogonal with this `gain`, or for `None` uniform within 1 / sqrt(inputs)."""
    uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    kernel_init = uniform if gain is None else nn.initializers.orthogonal(gain)
    return nn.Dense(
        features, kernel_init=kernel_init, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel), name=name
    )


class MLP(nn.Module, kw_only=True):
    """Dense layers of the `hidden` sizes, each followed by the activation. They act on the last axis.

    In an agent's network it scales byte observations to [0, 1], as the default encoder does.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    orthogonal: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activate = self.activation
        if not callable(activate):
            activate = names.look_up("activation", activate, ACTIVATIONS)
        x = pixels.scaled(x)
        for size in self.hidden:
            x = activate(dense(size, gain=math.sqrt(2) if self.orthogonal else None)(x))
        return x

"""Dense layers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core.types import Array
from jaxrl.kernels import mlp as kernels
from jaxrl.kernels.mlp import ACTIVATIONS
from jaxrl.messages import names
from jaxrl.networks import pixels, state
from jaxrl.networks.matmul import matmul
from jaxrl.networks.normalization import BatchRenorm

Module = nn.Module
Activation = str | Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An MLP's features, not yet computed, so that a native kernel can run the MLP and the head in one call."""

    inputs: Array
    parameters: list[Array]
    activation: str


@dataclasses.dataclass(frozen=True)
class RowFeatures:
    """The features of an observation, with the embeddings of the rows that its actions stand for.

    Attributes:
        rows: [B, A, E].
        allowed: [B, A] the rows that exist, if the observation has no action mask to say so.
    """

    features: Array
    rows: Array
    allowed: Array | None


Features: TypeAlias = Array | Deferred | RowFeatures
ROW_WIDTH = 32  # Of the ReLU layers that a set's rows share.


def computed(features: Features) -> Array:
    """A head with several layers calls this first, or each of them would compute the features again."""
    if isinstance(features, RowFeatures):
        return features.features
    if not isinstance(features, Deferred):
        return features
    return kernels.mlp(features.inputs, features.parameters, features.activation, has_head=False)


def for_several_layers(features: Features) -> Features:
    """`computed`, but for a head that may have an output for each row."""
    return features if isinstance(features, RowFeatures) else computed(features)


class Dense(nn.Dense):
    """Its name is part of the stored names of its weights."""

    def __call__(self, inputs: Features) -> Array:
        if isinstance(inputs, Deferred):
            own = _parameters(self.variables["params"], len(inputs.parameters[-1]), self.features)
            if own and kernels.serves(inputs.inputs, whole := inputs.parameters + own):
                return kernels.mlp(inputs.inputs, whole, inputs.activation, has_head=True)
        return super().__call__(computed(inputs))


def dense(features: int, *, gain: float | None, name: str | None = None) -> Dense:
    """A linear layer that starts orthogonal with this `gain`, or for `None` uniform within 1 / sqrt(inputs)."""
    uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    kernel_init = uniform if gain is None else nn.initializers.orthogonal(gain)
    return Dense(
        features, kernel_init=kernel_init, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel), name=name
    )


class MLP(nn.Module, kw_only=True):
    """Dense layers of the `hidden` sizes, each followed by the activation. They act on the last axis.

    In an agent's network it scales byte observations to [0, 1], as the default encoder does.

    Attributes:
        dropout: The rate of dropout after each dense layer, in training mode.
        layer_norm: LayerNorm before each activation.
        batch_renorm: `BatchRenorm` on the inputs, and after each activation.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    orthogonal: bool = False
    dropout: float = 0.0
    layer_norm: bool = False
    batch_renorm: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        activate = self.activation
        if not callable(activate):
            activate = names.look_up("activation", activate, ACTIVATIONS)

        def renormalized(x: Array) -> Array:
            return BatchRenorm()(x, train) if self.batch_renorm else x

        x = renormalized(pixels.scaled(x))
        for size in self.hidden:
            x = dense(size, gain=math.sqrt(2) if self.orthogonal else None)(x)
            x = nn.Dropout(self.dropout, deterministic=not train)(x) if self.dropout else x
            x = renormalized(activate(nn.LayerNorm()(x) if self.layer_norm else x))
        return x


def has_training_mode(network: Module | None) -> bool:
    """Whether a module may act otherwise in training."""
    return bool(network.dropout or network.batch_renorm) if type(network) is MLP else state.takes(network, "train")


def deferred(mlp: MLP, x: Array, *, train: bool = False) -> Features:
    """The features of [B, D] inputs, left for the head to compute if the native kernels serve them."""
    if mlp.layer_norm or has_training_mode(mlp):
        return mlp(x, train)
    if mlp.is_initializing() or not (isinstance(mlp.activation, str) and mlp.activation in ACTIVATIONS):
        return mlp(x)
    stored, sizes = mlp.variables.get("params", {}), itertools.pairwise((x.shape[-1], *mlp.hidden))
    layers = [_parameters(stored.get(f"Dense_{i}", {}), *size) for i, size in enumerate(sizes)]
    parameters = [array for layer in layers for array in layer]
    return Deferred(x, parameters, mlp.activation) if all(layers) and kernels.serves(x, parameters) else mlp(x)


def _parameters(layer: Mapping[str, Array], inputs: int, outputs: int) -> list[Array]:
    """A layer's weights and biases. Empty if they do not fit, which flax then reports."""
    fits = {name: jnp.shape(array) for name, array in layer.items()} == {
        "kernel": (inputs, outputs),
        "bias": (outputs,),
    }
    return [layer["kernel"], layer["bias"]] if fits else []

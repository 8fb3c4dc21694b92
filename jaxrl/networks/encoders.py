"""The default features of an observation: one-hot categories, convolutions over images, and the rest as it is."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from jaxrl import spaces
from jaxrl.arrays import concatenate, nan_unless
from jaxrl.core.types import Array, PyTree
from jaxrl.networks import pixels
from jaxrl.networks.convolution import conv
from jaxrl.networks.torsos import dense
from jaxrl.spaces import Spec
from jaxrl.spaces.trees import LeafSpace

_LARGE_SIDE = 36  # The least that the Nature CNN's strides fit into.
_SMALL_SIDE = 5


class CNN(nn.Module, kw_only=True):
    """From [B, H, W, C] images to [B, features]. The defaults are the Nature CNN (Mnih et al., 2015).

    In an agent's network it scales byte observations to [0, 1], as the default encoder does.

    Attributes:
        layers: The channels, kernel size and stride of each convolution. Each is unpadded, and followed by a ReLU.
        layer_norm: LayerNorm before each ReLU.
    """

    layers: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    features: int = 512
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = pixels.scaled(x)
        for layer in self.layers:
            x = nn.relu(nn.LayerNorm()(conv(*layer)(x))) if self.layer_norm else conv(*layer)(x, "relu")
        x = dense(self.features, gain=None)(x.reshape(len(x), -1))
        return nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)


class Encoder(nn.Module):
    """[B, ...] observations as one [B, D] array."""

    spec: Spec
    layer_norm: bool = False

    @nn.compact
    def __call__(self, obs: PyTree) -> Array:
        encode = functools.partial(_encode, layer_norm=self.layer_norm)
        return concatenate(jax.tree.leaves(spaces.map_leaves(encode, self.spec.observation_space, obs)), axis=-1)


def is_integer_box(space: Space) -> bool:
    """Whether an innermost space holds integers such as counts, which may be standardised. Bytes are scaled instead."""
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.integer) and not pixels.is_bytes(space)


def _encode(space: LeafSpace, x: Array, *, layer_norm: bool) -> Array:
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        index = x.reshape(len(x), -1).astype(jnp.int32) - np.reshape(space.start, (1, -1)).astype(np.int32)
        hot = jnp.concatenate([jax.nn.one_hot(index[:, i], int(n)) for i, n in enumerate(sizes)], axis=-1)
        return nan_unless(((index >= 0) & (index < sizes[None])).all(-1, keepdims=True), hot)

    height = height_axis(space)
    x = pixels.to_unit(x) if pixels.is_bytes(space) else x.astype(jnp.float32)
    if height is None:
        return x.reshape(len(x), -1)
    x = jnp.moveaxis(x, (height + 1, height + 2), (1, 2))
    x = x.reshape(*x.shape[:3], math.prod(x.shape[3:]))
    # The small network is MinAtar's (Young and Tian, 2019).
    is_large = min(x.shape[1:3]) >= _LARGE_SIDE
    network = CNN(layer_norm=layer_norm) if is_large else CNN(layers=((16, 3, 1),), features=128, layer_norm=layer_norm)
    return network(x)


def height_axis(space: Box | MultiBinary) -> int | None:
    """The first of an image's two spatial axes, which are the neighbours that hold the largest square."""
    sides = [sorted(pair) for pair in zip(space.shape, space.shape[1:], strict=False)]
    if not 1 <= len(sides) <= 3:
        return None
    axis = max(range(len(sides)), key=lambda i: (sides[i][0], -sides[i][1]))
    if len(sides) == 2 and max(space.shape) < _LARGE_SIDE and sides[0][0] >= _SMALL_SIDE and len(set(sides[1])) > 1:
        return 0  # A small board may have more channels than rows, and they usually come last.
    if len(sides) == 1:  # Most boxes of two axes are tables.
        return axis if space.dtype == np.uint8 and sides[axis][0] >= _LARGE_SIDE else None
    return axis if sides[axis][0] >= _SMALL_SIDE else None

"""A convolution that stays quick inside a loop on a CPU.

There, the gradients of XLA's own take about ten times as long as outside. So on a CPU it is a native kernel, or
else a matrix product over patches. Other platforms get the plain convolution.
"""

import flax.linen as nn
import jax
from jax import lax, numpy as jnp

from jaxrl.accel import precision
from jaxrl.core.types import Array
from jaxrl.kernels import mlp as kernels
from jaxrl.networks.matmul import matmul


class Conv(nn.Conv):
    """Square and unpadded, as `conv` makes it. Its name is part of the stored names of its weights."""

    def __call__(self, inputs: Array, activation: str | None = None) -> Array:
        stored, (side, _), stride = self.variables.get("params", {}), self.kernel_size, self.strides  # type: ignore[misc]
        own = {"kernel": (side, side, inputs.shape[-1], self.features), "bias": (self.features,)}
        fits = inputs.ndim == 4 and jax.tree.map(jnp.shape, dict(stored)) == own
        if fits and kernels.serves(inputs, [stored["kernel"], stored["bias"]]) and side <= min(inputs.shape[1:3]):
            return kernels.convolution(inputs, stored["kernel"], stored["bias"], stride, activation)  # type: ignore[arg-type]
        outputs = super().__call__(inputs)
        return outputs if activation is None else kernels.ACTIVATIONS[activation](outputs)


def conv(channels: int, side: int, stride: int) -> Conv:
    """It starts with He's uniform weights."""
    return Conv(
        channels,
        (side, side),
        stride,
        "VALID",
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_in", "uniform"),
        conv_general_dilated=lambda images, kernel, *_, **__: convolve(images, kernel, stride),
    )


def convolve(images: Array, kernel: Array, stride: int) -> Array:
    """[B, H, W, I] with a [K, K, I, O] kernel, unpadded."""

    def plain(images: Array, kernel: Array) -> Array:
        if not precision.is_bfloat16():
            return kernels.plain_convolution(images, kernel, stride)
        return kernels.plain_convolution(images.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16), stride).astype(
            kernel.dtype
        )

    def by_patches(images: Array, kernel: Array) -> Array:
        # With each stride x stride block folded into the channels, the stride is 1 and a patch is a few slices.
        blocks, weights = _folded(images, stride), _folded(jnp.moveaxis(kernel, -1, 0), stride)
        reach = weights.shape[1]
        height, width = blocks.shape[1] - reach + 1, blocks.shape[2] - reach + 1
        patches = jnp.concatenate(
            [blocks[:, row : row + height, column : column + width] for row in range(reach) for column in range(reach)],
            axis=-1,
        )
        outputs = matmul(patches.reshape(-1, patches.shape[-1]), weights.reshape(len(weights), -1).T)
        return outputs.reshape(*patches.shape[:3], len(weights))

    if len(kernel) % stride:
        return plain(images, kernel)
    return lax.platform_dependent(images, kernel, cpu=by_patches, default=plain)


def _folded(images: Array, side: int) -> Array:
    count, height, width, channels = images.shape
    rows, columns = height // side, width // side
    blocks = images[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side * channels)
    return blocks.swapaxes(2, 3).reshape(count, rows, columns, side * side * channels)

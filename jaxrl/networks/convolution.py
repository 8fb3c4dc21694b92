"""A convolution that stays quick inside a loop on a CPU.

There, the gradients of XLA's own take about ten times as long as outside. So on a CPU it is a matrix product over
patches. Other platforms get the plain convolution.
"""

from jax import lax
from jax import numpy as jnp

from jaxrl.core.types import Array
from jaxrl.networks.matmul import matmul


def convolve(images: Array, kernel: Array, stride: int) -> Array:
    """[B, H, W, I] with a [K, K, I, O] kernel, unpadded."""

    def plain(images: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", dimension_numbers=layout)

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

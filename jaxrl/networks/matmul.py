"""A dense layer's matrix product, in the forms that are quick on a CPU. Other platforms get the plain one.

The weight gradient is inputs.T @ cotangents. XLA folds the transpose into the product, and its CPU backend then takes a
kernel that is two to eight times slower, so a barrier keeps the transpose apart. And a product that sums only a few
terms is written out, so that it fuses with the activation and is not handed to other threads.

From jax 0.12 on, the plain product is as quick as these or quicker.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.accel import precision
from jaxrl.core.types import Array

_FEW = 4


def matmul(inputs: Array, kernel: Array) -> Array:
    """[..., I] @ [I, O]."""
    if jax.__version_info__ >= (0, 12) or precision.is_bfloat16():
        return inputs @ kernel
    rows = inputs.reshape(math.prod(inputs.shape[:-1]), len(kernel))
    return _tuned(rows, kernel).reshape(*inputs.shape[:-1], kernel.shape[1])


@jax.custom_jvp
def _tuned(inputs: Array, kernel: Array) -> Array:
    if len(kernel) > _FEW or kernel.dtype != jnp.float32:  # Shorter floats would round after each term.
        return inputs @ kernel
    return lax.platform_dependent(inputs, kernel, cpu=_written_out, default=jnp.matmul)


@_tuned.defjvp
def _tuned_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    def plain(inputs: Array, kernel: Array, inputs_dot: Array, kernel_dot: Array) -> Array:
        return inputs_dot @ kernel + inputs @ kernel_dot

    if 1 in primals[1].shape:  # A matrix times a vector has a kernel of its own.
        return _tuned(*primals), plain(*primals, *tangents)
    return _tuned(*primals), lax.platform_dependent(*primals, *tangents, cpu=_tangent_on_cpu, default=plain)


def _written_out(inputs: Array, kernel: Array) -> Array:
    return sum((inputs[:, i, None] * kernel[None, i] for i in range(1, len(kernel))), inputs[:, :1] * kernel[:1])


def _tangent_on_cpu(inputs: Array, kernel: Array, inputs_dot: Array, kernel_dot: Array) -> Array:
    """Each form is chosen for what reverse mode turns it into."""
    apart, (width, outputs) = lax.optimization_barrier, kernel.shape
    if outputs <= _FEW:
        through_inputs = jnp.stack([(inputs_dot * column[None]).sum(-1) for column in apart(kernel.T)], axis=-1)
    else:
        through_inputs = inputs_dot @ kernel
    if inputs.size <= (len(inputs) + width) * outputs:  # Whichever has fewer numbers to transpose.
        return through_inputs + apart(inputs.T).T @ kernel_dot
    return through_inputs + apart(apart(kernel_dot.T) @ inputs.T).T

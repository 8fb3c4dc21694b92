"""A dense layer's matrix product, with a weight gradient that is quick on a CPU.

That gradient is inputs.T @ cotangents. XLA folds the transpose into the product, and its CPU backend then takes a
kernel that is two to eight times slower. A barrier keeps the transpose apart. Other platforms get the plain product.
"""

import jax
from jax import lax

from jaxrl.core.types import Array


@jax.custom_jvp
def matmul(inputs: Array, kernel: Array) -> Array:
    """[B, I] @ [I, O]."""
    return inputs @ kernel


@matmul.defjvp
def _matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (inputs, kernel), (inputs_dot, kernel_dot) = primals, tangents
    if 1 in kernel.shape:
        through_kernel = inputs @ kernel_dot  # A matrix times a vector has a kernel of its own.
    elif kernel.shape[0] <= kernel.shape[1]:
        through_kernel = _apart_on_cpu(inputs.T).T @ kernel_dot
    else:
        # The cotangents are the narrower side, so transposing them is cheaper.
        through_kernel = _apart_on_cpu(_apart_on_cpu(kernel_dot.T) @ inputs.T).T
    return inputs @ kernel, inputs_dot @ kernel + through_kernel


def _apart_on_cpu(array: Array) -> Array:
    return lax.platform_dependent(array, cpu=lax.optimization_barrier, default=lambda x: x)

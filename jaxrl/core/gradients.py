"""Where gradients stop."""

from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")
Flag: TypeAlias = bool | jax.Array


def stop_gradient_if(stop: Flag, tree: T) -> T:
    if isinstance(stop, jax.core.Tracer):
        return jax.tree.map(lambda x: jnp.where(stop, jax.lax.stop_gradient(x), x), tree)
    return jax.lax.stop_gradient(tree) if stop else tree

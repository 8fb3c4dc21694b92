"""`jax.nn`'s softmax over the last axis, in a form that is several times as fast on a CPU for rows of atoms."""

import jax
import jax.numpy as jnp

from jaxrl.core.types import Array


def softmax(logits: Array) -> Array:
    weights = jnp.exp(_shift(logits))
    return (weights / weights.sum(-1, keepdims=True)).reshape(logits.shape)


def log_softmax(logits: Array) -> Array:
    shifted = _shift(logits)
    return (shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))).reshape(logits.shape)


def _shift(logits: Array) -> Array:
    """The rows less their largest values. With more than two axes, XLA would not vectorise what follows."""

    def max_without_nan(x: Array) -> Array:
        """Looking out for NaN is most of the work of `max`, and a row's sum spreads it anyway."""
        return jax.lax.reduce(x, jnp.array(-jnp.inf, x.dtype), lambda a, b: jax.lax.select(a > b, a, b), (1,))

    rows = logits.reshape(-1, logits.shape[-1])
    largest = jax.lax.platform_dependent(jax.lax.stop_gradient(rows), cpu=max_without_nan, default=lambda x: x.max(1))
    return rows - largest[:, None]

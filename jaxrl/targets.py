"""Target networks."""

import jax
import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.types import Array, ArrayLike, PyTree, Scalar
from jaxrl.network_state import is_float, is_state

__all__ = ["init", "sync", "tick"]


def init(online: PyTree) -> PyTree:
    """A first target: the weights in buffers of their own, so that a state that holds both can be donated."""
    return jax.tree.map(jnp.copy, online)


def tick(phase: Array, period: int | Array) -> Array:
    """Count one step round a period, for `sync`'s `step`. It is 0 when the period is up, and never overflows."""
    return jnp.where(phase + 1 >= period, 0, phase + 1)


def sync(*, online: PyTree, target: PyTree, tau: Scalar = 1.0, step: ArrayLike = 0, period: ArrayLike = 1) -> PyTree:
    """Move the target to tau * online + (1 - tau) * target, if `step` is a multiple of `period`.

    `tau=1` with a period is DQN's hard copy; a small `tau` at every step is DDPG's soft update. A network's
    statistics move like its weights, and its counters are copied.

    Example:
        >>> float(sync(online=4.0, target=0.0, tau=0.25))
        1.0
    """
    validate.scalars(tau=tau, step=step, period=period)
    validate.number("tau", tau, low=0.0, high=1.0)
    validate.number("period", period, low=1)
    validate.same_leaves(online=online, target=target)
    due = jnp.asarray(step) % period == 0

    def move(new: ArrayLike, old: ArrayLike) -> jax.Array:
        return jnp.where(due, tau * new + (1 - tau) * old, old).astype(jnp.result_type(old))

    def move_variable(new: Array, old: Array) -> jax.Array:
        return move(new, old) if is_float(old) else jnp.where(due, new, old)

    def move_node(new: PyTree, old: PyTree) -> PyTree:
        return jax.tree.map(move_variable, new, old) if is_state(old) else move(new, old)

    return jax.tree.map(move_node, online, target, is_leaf=is_state)

"""Keeping some leaves of a pytree as they are. `frozen` holds their indices among its leaves."""

from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def restore(new: T, old: T, frozen: tuple[int, ...]) -> T:
    """`new`, with the frozen leaves of `old`."""
    if not frozen:
        return new
    leaves, structure = jax.tree.flatten(new)
    pairs = enumerate(zip(jax.tree.leaves(old), leaves, strict=True))
    return jax.tree.unflatten(structure, [before if index in frozen else after for index, (before, after) in pairs])


def zero(grads: T, frozen: tuple[int, ...]) -> T:
    """Gradients with zeros for the frozen leaves, which then do not count towards the norm that is clipped."""
    return restore(grads, jax.tree.map(jnp.zeros_like, grads), frozen)

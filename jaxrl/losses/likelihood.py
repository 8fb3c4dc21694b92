"""Supervised losses on actions."""

import jax

from jaxrl.core.types import Array, PyTree
from jaxrl.distributions import Product


def negative_log_likelihood(*, distribution: PyTree, actions: PyTree) -> Array:
    """-log pi(actions), summed over the leaves of a nested action. The actions get no gradient.

    Args:
        distribution: A distribution with the batch [B], or any pytree of them.
        actions: Its values, in a pytree of the same form.

    Example:
        >>> from jaxrl.distributions import Categorical
        >>> round(float(negative_log_likelihood(distribution=Categorical(logits=[0.0, 0.0]), actions=1)), 4)
        0.6931

    References:
        Pomerleau, ALVINN: An Autonomous Land Vehicle in a Neural Network, 1988.
        https://papers.nips.cc/paper/95-alvinn-an-autonomous-land-vehicle-in-a-neural-network
    """
    return -Product(parts=distribution).log_prob(jax.lax.stop_gradient(actions))

"""Learning a reward from preferences (Christiano et al., 2017)."""

import jax
import jax.numpy as jnp

from jaxrl.arrays import floats
from jaxrl.core import validate
from jaxrl.core.types import Array, ArrayLike, Scalar


def preference(
    *, first_rewards: ArrayLike, second_rewards: ArrayLike, labels: ArrayLike, penalty: Scalar = 0.0
) -> Array:
    """The cross-entropy of P(first over second) = sigmoid(the first's sum less the second's), giving [B].

    Args:
        first_rewards: [T, B] a model's rewards along one segment of each pair.
        second_rewards: [T, B] along the other.
        labels: [B] the probability that the first is preferred: 1, 0, or 0.5 for a tie.
        penalty: The weight of the pair's mean squared reward, which fixes the offset that comparisons leave free.

    Example:
        >>> round(float(preference(first_rewards=[1.0, 2.0], second_rewards=[3.0, 0.0], labels=1.0)), 4)
        0.6931

    References:
        Christiano et al., Deep Reinforcement Learning from Human Preferences, 2017. https://arxiv.org/abs/1706.03741
    """
    validate.scalars(penalty=penalty)
    chance = jax.lax.stop_gradient(floats(labels))
    first, second = validate.same_shape(
        first_rewards=validate.extra_axes("first_rewards", first_rewards, first="T", labels=chance),
        second_rewards=second_rewards,
    )
    margin = (first - second).sum(0)
    cross_entropy = chance * jax.nn.softplus(-margin) + (1 - chance) * jax.nn.softplus(margin)
    return cross_entropy + penalty * (jnp.square(first) + jnp.square(second)).mean(0) / 2

"""MARWIL (Wang et al., 2018): imitation that favours the actions which did better than expected."""

import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.gradients import Flag, stop_gradient_if
from jaxrl.core.types import Array, ArrayLike, Scalar


def marwil_policy(
    *,
    log_probs: ArrayLike,
    advantages: ArrayLike,
    beta: Scalar,
    scale: Scalar = 1.0,
    max_weight: Scalar = 20.0,
    stop_target_gradients: Flag = True,
) -> Array:
    """-min(exp(beta A / scale), max_weight) log pi. With beta = 0 this is behaviour cloning.

    Gradients flow through `log_probs` only, unless `stop_target_gradients=False`.

    Args:
        log_probs: [B] of the recorded actions.
        advantages: [B] each return less the critic's value.
        scale: The root mean square of the advantages, so that beta does not depend on the rewards' units.

    Example:
        >>> float(marwil_policy(log_probs=-2.0, advantages=100.0, beta=1.0, max_weight=4.0))
        8.0

    References:
        Wang et al., Exponentially Weighted Imitation Learning for Batched Historical Data, 2018.
        https://papers.nips.cc/paper/7866-exponentially-weighted-imitation-learning-for-batched-historical-data
    """
    validate.scalars(beta=beta, scale=scale, max_weight=max_weight)
    scale = validate.number("scale", scale, low=0.0, above=True)
    log_pi, gain = validate.same_shape(log_probs=log_probs, advantages=advantages)
    # Bound before exp: an overflow there would turn the gradient into NaN.
    weights = jnp.minimum(jnp.exp(jnp.minimum(beta * gain / scale, jnp.log(max_weight) + 1)), max_weight)
    return -stop_gradient_if(stop_target_gradients, weights) * log_pi


def marwil_value(*, values: ArrayLike, targets: ArrayLike, stop_target_gradients: Flag = True) -> Array:
    """Half the squared advantage, (targets - values)^2 / 2.

    Gradients flow through `values` only, unless `stop_target_gradients=False`.

    References:
        Wang et al., Exponentially Weighted Imitation Learning for Batched Historical Data, 2018.
        https://papers.nips.cc/paper/7866-exponentially-weighted-imitation-learning-for-batched-historical-data
    """
    v, goal = validate.same_shape(values=values, targets=targets)
    return 0.5 * jnp.square(stop_gradient_if(stop_target_gradients, goal) - v)

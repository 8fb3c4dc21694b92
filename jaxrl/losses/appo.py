"""APPO (Luo et al., 2020, as IMPACT): PPO's surrogate for actions that an older policy took."""

import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.gradients import Flag
from jaxrl.core.types import Array, ArrayLike, Scalar
from jaxrl.losses.ppo import ppo_clip


def appo_clip(
    *,
    log_probs: ArrayLike,
    behavior_log_probs: ArrayLike,
    target_log_probs: ArrayLike,
    advantages: ArrayLike,
    clip: Scalar | None,
    max_ratio: Scalar = 2.0,
    stop_target_gradients: Flag = True,
) -> Array:
    """`ppo_clip` with the ratio min(mu / target, max_ratio) pi / mu.

    Gradients flow through `log_probs` only, unless `stop_target_gradients=False`.

    Args:
        log_probs: [B] under pi, the policy being trained.
        behavior_log_probs: [B] under mu, the policy that acted.
        target_log_probs: [B] under the lagged copy of pi.
        advantages: [B] from `returns.vtrace`, for the ratios target / mu.

    Example:
        >>> float(appo_clip(log_probs=-1.0, behavior_log_probs=-1.0, target_log_probs=-9.0, advantages=1.0, clip=None))
        -2.0

    References:
        Luo et al., IMPACT: Importance Weighted Asynchronous Architectures with Clipped Target Networks, 2020.
        https://arxiv.org/abs/1912.00167
    """
    validate.scalars(max_ratio=max_ratio)
    max_ratio = validate.number("max_ratio", max_ratio, low=0.0, above=True)
    _, behaviour, target = validate.same_shape(
        log_probs=log_probs, behavior_log_probs=behavior_log_probs, target_log_probs=target_log_probs
    )
    anchor = jnp.maximum(target, behaviour - jnp.log(max_ratio))
    return ppo_clip(
        log_probs=log_probs,
        old_log_probs=anchor,
        advantages=advantages,
        clip=clip,
        stop_target_gradients=stop_target_gradients,
    )

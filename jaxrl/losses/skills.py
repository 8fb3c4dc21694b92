"""The model of DADS (Sharma et al., 2020)."""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl.core import validate
from jaxrl.core.types import Array, ArrayLike, Scalar


def skill_dynamics(
    *, log_probs: ArrayLike, policy_log_probs: ArrayLike, behavior_log_probs: ArrayLike, max_ratio: Scalar = 10.0
) -> Array:
    """-clip(pi / mu, 1 / max_ratio, max_ratio) log q: maximum likelihood, on steps that an older policy mu took.

    Gradients flow through `log_probs` only.

    Args:
        log_probs: [B] of each step's change under the model q.
        policy_log_probs: [B] of its action, under the policy pi of today.
        behavior_log_probs: [B] of its action, when it was taken.

    Example:
        >>> float(skill_dynamics(log_probs=-2.0, policy_log_probs=0.0, behavior_log_probs=-100.0))
        20.0

    References:
        Sharma et al., Emergent Real-World Robotic Skills via Unsupervised Off-Policy RL, 2020.
        https://arxiv.org/abs/2004.12974
    """
    validate.scalars(max_ratio=max_ratio)
    max_ratio = validate.number("max_ratio", max_ratio, low=1.0)
    log_q, log_pi, log_mu = validate.same_shape(
        log_probs=log_probs, policy_log_probs=policy_log_probs, behavior_log_probs=behavior_log_probs
    )
    return -stop_gradient(jnp.clip(jnp.exp(log_pi - log_mu), 1 / max_ratio, max_ratio)) * log_q

"""Soft actor-critic (Haarnoja et al., 2018), and its form for discrete actions (Christodoulou, 2019).

The temperature `alpha` gets a gradient from its own loss only.
"""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl.arrays import floats, pick, weighted
from jaxrl.core import modes, validate
from jaxrl.core.gradients import Flag
from jaxrl.core.types import Array, ArrayLike, Scalar
from jaxrl.losses.ddpg import ddpg_critic
from jaxrl.losses.temporal_difference import TDLoss, td_loss


@modes.numpy_promotion()
def sac_critic(
    *,
    q_values: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    next_log_probs: ArrayLike,
    alpha: Scalar,
    huber_delta: Scalar | None = None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """Regress each critic on r + discount * (the minimum target Q(s', a') - alpha log pi(a' | s')), giving [N, B].

    Args:
        next_log_probs: [B] log pi of the action a', freshly drawn at s'. The rest are `ddpg_critic`'s arguments.

    References:
        Haarnoja et al., Soft Actor-Critic Algorithms and Applications, 2018. https://arxiv.org/abs/1812.05905
    """
    validate.scalars(alpha=alpha)
    r, log_probs = validate.same_shape(rewards=rewards, next_log_probs=next_log_probs)
    next_q = validate.extra_axes("next_target_q_values", next_target_q_values, first="M", rewards=r)
    soft_q = next_q - alpha * log_probs
    return ddpg_critic(
        q_values=q_values,
        rewards=r,
        discounts=discounts,
        next_target_q_values=soft_q,
        huber_delta=huber_delta,
        stop_target_gradients=stop_target_gradients,
    )


def sac_actor(*, q_values: ArrayLike, log_probs: ArrayLike, alpha: Scalar) -> Array:
    """alpha log pi(a | s) - the minimum Q(s, a), for an action drawn with the reparameterisation trick.

    Args:
        q_values: [N, B] each critic at the drawn action, differentiable with respect to it.
        log_probs: [B]

    Example:
        >>> float(sac_actor(q_values=[3.0, 2.0], log_probs=-1.0, alpha=0.5))
        -2.5

    References:
        Haarnoja et al., Soft Actor-Critic Algorithms and Applications, 2018. https://arxiv.org/abs/1812.05905
    """
    validate.scalars(alpha=alpha)
    log_pi = floats(log_probs)
    return stop_gradient(alpha) * log_pi - validate.extra_axes("q_values", q_values, first="N", log_probs=log_pi).min(0)


def sac_alpha(*, log_alpha: Scalar, log_probs: ArrayLike, target_entropy: Scalar) -> Array:
    """-log alpha * (log pi + target_entropy), which raises alpha while the entropy is below its target.

    Gradients flow through `log_alpha` only.

    References:
        Haarnoja et al., Soft Actor-Critic Algorithms and Applications, 2018. https://arxiv.org/abs/1812.05905
    """
    validate.scalars(log_alpha=log_alpha, target_entropy=target_entropy)
    return -log_alpha * stop_gradient(floats(log_probs) + target_entropy)


@modes.numpy_promotion()
def sac_discrete_critic(
    *,
    q_values: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    next_log_probs: ArrayLike,
    alpha: Scalar,
    huber_delta: Scalar | None = None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """`sac_critic` with the exact expectation over a', giving [N, B].

    Args:
        q_values: [N, B, A] each critic at s.
        actions: [B] indices from 0. One out of range gives NaN for its example.
        next_target_q_values: [M, B, A] target critics at s'.
        next_log_probs: [B, A] log pi of every action at s'; -inf for one that is not allowed.

    References:
        Christodoulou, Soft Actor-Critic for Discrete Action Settings, 2019. https://arxiv.org/abs/1910.07207
    """
    a, r, d = validate.same_shape(actions=validate.integers("actions", actions), rewards=rewards, discounts=discounts)
    q = validate.extra_axes("q_values", q_values, first="N", last="A", actions=a)
    next_q = validate.extra_axes("next_target_q_values", next_target_q_values, first="M", each_critic=q[0])
    log_pi = floats(next_log_probs)
    validate.extra_axes("next_target_q_values", next_q, first="M", next_log_probs=log_pi)
    validate.scalars(alpha=alpha)
    soft_q = next_q.min(0) - alpha * jnp.where(jnp.isneginf(log_pi), 0.0, log_pi)
    next_values = weighted(jnp.exp(log_pi), soft_q).sum(-1)
    return td_loss(
        pick(q, a),
        rewards=r,
        discounts=d,
        next_values=next_values,
        huber_delta=huber_delta,
        stop_target_gradients=stop_target_gradients,
    )


def sac_discrete_actor(*, q_values: ArrayLike, log_probs: ArrayLike, alpha: Scalar) -> Array:
    """`sac_actor` with the exact expectation over the actions. Gradients flow through `log_probs` only.

    Args:
        q_values: [N, B, A]
        log_probs: [B, A] log pi of every action; -inf for one that is not allowed.

    References:
        Christodoulou, Soft Actor-Critic for Discrete Action Settings, 2019. https://arxiv.org/abs/1910.07207
    """
    log_pi = floats(log_probs)
    each = sac_actor(q_values=stop_gradient(floats(q_values)), log_probs=log_pi, alpha=alpha)
    return weighted(jnp.exp(log_pi), each).sum(-1)


def sac_discrete_alpha(*, log_alpha: Scalar, log_probs: ArrayLike, target_entropy: Scalar) -> Array:
    """`sac_alpha` with the exact expectation over `log_probs`, [B, A].

    References:
        Christodoulou, Soft Actor-Critic for Discrete Action Settings, 2019. https://arxiv.org/abs/1910.07207
    """
    log_pi = floats(log_probs)
    expected = weighted(jnp.exp(log_pi), log_pi).sum(-1)
    return sac_alpha(log_alpha=log_alpha, log_probs=expected, target_entropy=target_entropy)

"""Deterministic policy gradients: DDPG, and TD3, which is DDPG with more than one critic."""

from jaxrl.arrays import floats
from jaxrl.core import validate
from jaxrl.core.gradients import Flag
from jaxrl.core.types import Array, ArrayLike, Scalar
from jaxrl.losses.temporal_difference import TDLoss, td_loss


def ddpg_critic(
    *,
    q_values: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    huber_delta: Scalar | None = None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """Regress each critic on r + discount * the minimum over the target critics, giving [N, B].

    With one critic this is DDPG, and with two it is TD3.

    Gradients flow through `q_values` only, unless `stop_target_gradients=False`.

    Args:
        q_values: [N, B] each critic at the stored (s, a).
        rewards: [B]
        discounts: [B]
        next_target_q_values: [M, B] target critics at s' and the target actor's action there. They may be fewer than
            the critics, as in REDQ.
        huber_delta: The error beyond which the loss grows linearly; `None` keeps it quadratic.

    Example:
        >>> ddpg_critic(q_values=[0.0, 1.0], rewards=1.0, discounts=0.5, next_target_q_values=[4.0, 2.0]).td_error
        Array([2., 1.], dtype=float32)

    References:
        Lillicrap et al., Continuous Control with Deep Reinforcement Learning, 2016. https://arxiv.org/abs/1509.02971
        Fujimoto et al., Addressing Function Approximation Error in Actor-Critic Methods, 2018.
        https://arxiv.org/abs/1802.09477
    """
    r, d = validate.same_shape(rewards=rewards, discounts=discounts)
    q = validate.extra_axes("q_values", q_values, first="N", rewards=r)
    next_q = validate.extra_axes("next_target_q_values", next_target_q_values, first="M", rewards=r)
    return td_loss(
        q,
        rewards=r,
        discounts=d,
        next_values=next_q.min(0),
        huber_delta=huber_delta,
        stop_target_gradients=stop_target_gradients,
    )


def ddpg_actor(*, q_values: ArrayLike) -> Array:
    """-Q(s, actor(s)), which moves the actor up the critic's slope.

    Args:
        q_values: [B] one critic at the actor's actions, differentiable with respect to those.

    References:
        Lillicrap et al., Continuous Control with Deep Reinforcement Learning, 2016. https://arxiv.org/abs/1509.02971
    """
    return -floats(q_values)

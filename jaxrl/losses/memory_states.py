"""The writer's losses in memory-state DDPG (after Zhang et al., 2016). The policy's own loss is `ddpg_actor`."""

import jax

from jaxrl.arrays import floats
from jaxrl.core import validate
from jaxrl.core.gradients import Flag
from jaxrl.core.types import Array, ArrayLike
from jaxrl.losses.temporal_difference import td_loss


def memory_bellman(
    *,
    q_values: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    stop_target_gradients: Flag = True,
) -> Array:
    """The squared Bellman error, not halved. It teaches the writer to keep what the critic needs to predict rewards.

    Gradients flow through `q_values` only, unless `stop_target_gradients=False`.

    Args:
        q_values: [B] the critic at the stored action and the unrolled memories and writes.
        rewards: [B]
        discounts: [B]
        next_target_q_values: [B] the target critic at the successor, whose memory is the write.

    Example:
        >>> float(memory_bellman(q_values=0.0, rewards=1.0, discounts=0.5, next_target_q_values=4.0))
        9.0

    References:
        Zhang et al., Learning Deep Neural Network Policies with Continuous Memory States, 2016.
        https://arxiv.org/abs/1507.01273
    """
    q, r, d, next_q = validate.same_shape(
        q_values=q_values, rewards=rewards, discounts=discounts, next_target_q_values=next_target_q_values
    )
    td = td_loss(
        q,
        rewards=r,
        discounts=d,
        next_values=next_q,
        huber_delta=None,
        stop_target_gradients=stop_target_gradients,
    )
    return 2 * td.loss


def memory_saved_gradient(*, writes: ArrayLike, gradients: ArrayLike) -> Array:
    """The dot product whose gradient at `writes` is `gradients`. It joins a window to the steps that follow it.

    Args:
        writes: [B, M] at each window's last step.
        gradients: [B, M] of the loss at the next step's memory, saved by an earlier update.

    Example:
        >>> jax.grad(lambda w: memory_saved_gradient(writes=w, gradients=[3.0, 4.0]))(floats([1, 2])).tolist()
        [3.0, 4.0]

    References:
        Zhang et al., Learning Deep Neural Network Policies with Continuous Memory States, 2016.
        https://arxiv.org/abs/1507.01273
    """
    w, g = validate.same_shape(writes=floats(writes), gradients=gradients)
    return (w * jax.lax.stop_gradient(g)).sum(-1)

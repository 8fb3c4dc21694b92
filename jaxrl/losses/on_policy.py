"""The classic on-policy losses: SARSA and the policy gradient."""

from jaxrl.arrays import pick, weighted
from jaxrl.core import validate
from jaxrl.core.gradients import Flag, stop_gradient_if
from jaxrl.core.types import Array, ArrayLike, Scalar
from jaxrl.losses.temporal_difference import TDLoss, td_loss


def sarsa(
    *,
    q_values: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    next_actions: ArrayLike,
    huber_delta: Scalar | None = None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """SARSA: regress Q(s, a) on r + discount * Q(s', a'), for the action a' that was taken next.

    Args:
        next_actions: [B] indices from 0. The other arguments are those of `dqn`.

    References:
        Sutton and Barto, Reinforcement Learning: An Introduction, 2018, section 6.4.
        http://incompleteideas.net/book/the-book-2nd.html
    """
    indices = {"actions": actions, "next_actions": next_actions}
    a, next_a, r, d = validate.same_shape(
        **{name: validate.integers(name, each) for name, each in indices.items()}, rewards=rewards, discounts=discounts
    )
    q, next_q = validate.same_shape(
        q_values=validate.extra_axes("q_values", q_values, last="A", actions=a),
        next_target_q_values=next_target_q_values,
    )
    return td_loss(
        pick(q, a),
        rewards=r,
        discounts=d,
        next_values=pick(next_q, next_a),
        huber_delta=huber_delta,
        stop_target_gradients=stop_target_gradients,
    )


def expected_sarsa(
    *,
    q_values: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_target_q_values: ArrayLike,
    next_probs: ArrayLike,
    huber_delta: Scalar | None = None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """Expected SARSA: regress Q(s, a) on r + discount * the policy's mean of Q(s', a').

    Args:
        next_probs: [B, A] the policy at s'. The other arguments are those of `dqn`.

    References:
        Sutton and Barto, Reinforcement Learning: An Introduction, 2018, section 6.6.
        http://incompleteideas.net/book/the-book-2nd.html
    """
    a, r, d = validate.same_shape(actions=validate.integers("actions", actions), rewards=rewards, discounts=discounts)
    q, next_q, p = validate.same_shape(
        q_values=validate.extra_axes("q_values", q_values, last="A", actions=a),
        next_target_q_values=next_target_q_values,
        next_probs=next_probs,
    )
    return td_loss(
        pick(q, a),
        rewards=r,
        discounts=d,
        next_values=weighted(p, next_q).sum(-1),
        huber_delta=huber_delta,
        stop_target_gradients=stop_target_gradients,
    )


def policy_gradient(*, log_probs: ArrayLike, advantages: ArrayLike, stop_target_gradients: Flag = True) -> Array:
    """The loss of REINFORCE and A2C, -advantages * log_probs.

    Gradients flow through `log_probs` only, unless `stop_target_gradients=False`.

    Args:
        log_probs: [B] of the actions that were taken.
        advantages: [B] or plain returns.

    References:
        Williams, Simple statistical gradient-following algorithms, 1992. https://doi.org/10.1007/BF00992696
    """
    log_p, a = validate.same_shape(log_probs=log_probs, advantages=advantages)
    return -stop_gradient_if(stop_target_gradients, a) * log_p

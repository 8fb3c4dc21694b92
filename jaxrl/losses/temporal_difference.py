"""The step that all Q-learning and critic losses end with."""

import jax.numpy as jnp

from jaxrl.arrays import weighted
from jaxrl.core import modes, validate
from jaxrl.core.gradients import Flag, stop_gradient_if
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Scalar


class TDLoss(Record):
    """A temporal-difference loss, [B] or [N, B].

    Attributes:
        loss: Half the squared error, or Huber's loss if `huber_delta` was given.
        td_error: The target minus the prediction.
    """

    loss: Array
    td_error: Array


@modes.numpy_promotion()
def td_loss(
    predictions: Array,
    *,
    rewards: Array,
    discounts: Array,
    next_values: Array,
    huber_delta: Scalar | None,
    stop_target_gradients: Flag = True,
) -> TDLoss:
    """Regress `predictions`, [B] or [N, B], on rewards + discounts * next_values.

    References:
        Sutton and Barto, Reinforcement Learning: An Introduction, 2018.
        http://incompleteideas.net/book/the-book-2nd.html
    """
    error = stop_gradient_if(stop_target_gradients, rewards + weighted(discounts, next_values)) - predictions
    return TDLoss(loss=0.5 * jnp.square(error) if huber_delta is None else huber(error, huber_delta), td_error=error)


def huber(error: Array, huber_delta: Scalar) -> Array:
    validate.scalars(huber_delta=huber_delta)
    huber_delta = validate.number("huber_delta", huber_delta, low=0.0, above=True)
    slope = jnp.clip(error, -huber_delta, huber_delta)
    return slope * (error - 0.5 * slope)

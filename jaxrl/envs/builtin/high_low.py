"""The smallest task that needs memory."""

import jax
import jax.numpy as jnp

from jaxrl.arrays import floats
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs.builtin.geometry import symmetric_box
from jaxrl.interfaces.protocols import Step


class HighLow(Record):
    """The first observation is 1 or -1, and later ones are 0. The only reward is the last action times that sign.

    The best return is 1. Without memory it is 0, unless the episode has only one step.
    """

    horizon: Scalar = 25.0

    observation_space = symmetric_box(1.0)
    action_space = symmetric_box(1.0)

    def reset(self, key: Key) -> tuple[tuple[Array, Array], Array]:
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (sign, jnp.int32(0)), sign[None]

    def step(self, key: Key, state: tuple[Array, Array], action: Array) -> tuple[tuple[Array, Array], Step]:
        sign, time = state
        is_last = floats(time + 1) >= self.horizon
        reward = jnp.where(is_last, sign * jnp.clip(action[0], -1.0, 1.0), 0.0)
        return (sign, time + 1), Step(obs=jnp.zeros(1), reward=reward, terminated=is_last)

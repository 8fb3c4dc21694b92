"""Swing a pendulum up and hold it there."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs import rendering
from jaxrl.envs.builtin.geometry import symmetric_box, wrap_angle
from jaxrl.interfaces.protocols import Step

_MAX_SPIN = 8.0
_MAX_TORQUE = 2.0


class Pendulum(Record):
    """Gymnasium's Pendulum-v1. The state is (angle from upright, angular velocity)."""

    gravity: Scalar = 10.0
    mass: Scalar = 1.0
    length: Scalar = 1.0
    dt: Scalar = 0.05

    observation_space = symmetric_box(1.0, 1.0, _MAX_SPIN)
    action_space = symmetric_box(_MAX_TORQUE)

    def reset(self, key: Key) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1.0, maxval=1.0) * jnp.array([jnp.pi, 1.0])
        return state, self._observe(state)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        angle, spin = state
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        cost = wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin_rate = 3 * (self.gravity * jnp.sin(angle) / 2 + torque / (self.mass * self.length)) / self.length
        spin = jnp.clip(spin + self.dt * spin_rate, -_MAX_SPIN, _MAX_SPIN)
        state = jnp.stack([angle + self.dt * spin, spin])
        return state, Step(obs=self._observe(state), reward=-cost)

    def render(self, state: Array) -> np.ndarray:
        return rendering.as_in_gymnasium("Pendulum-v1", state)

    def _observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


class PendulumNoVel(Pendulum):
    """Pendulum with the velocity hidden: the observation is the angle's cosine and sine."""

    observation_space = symmetric_box(1.0, 1.0)

    def _observe(self, state: Array) -> Array:
        return super()._observe(state)[:2]

"""Balance a pole on a cart (Barto et al., 1983)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete

from jaxrl.arrays import floats
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs import rendering
from jaxrl.envs.builtin.geometry import symmetric_box
from jaxrl.interfaces.protocols import Step

_MAX_POSITION = 2.4
_MAX_ANGLE = math.radians(12)


class CartPole(Record):
    """Gymnasium's CartPole-v1. State and observation are (position, velocity, angle, angular velocity)."""

    gravity: Scalar = 9.8
    cart_mass: Scalar = 1.0
    pole_mass: Scalar = 0.1
    half_length: Scalar = 0.5
    force: Scalar = 10.0
    dt: Scalar = 0.02

    observation_space = symmetric_box(2 * _MAX_POSITION, math.inf, 2 * _MAX_ANGLE, math.inf)
    action_space = Discrete(2)

    def reset(self, key: Key) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, self._observe(state)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass = self.cart_mass + self.pole_mass
        share = self.pole_mass / mass
        push = floats(2 * action - 1) * self.force / mass + share * self.half_length * spin**2 * sin
        spin_rate = (self.gravity * sin - push * cos) / (self.half_length * (4 / 3 - share * cos**2))
        acceleration = push - share * self.half_length * spin_rate * cos
        state = state + self.dt * jnp.stack([velocity, acceleration, spin, spin_rate])
        fell = (jnp.abs(state[0]) > _MAX_POSITION) | (jnp.abs(state[2]) > _MAX_ANGLE)
        return state, Step(obs=self._observe(state), reward=1.0, terminated=fell)

    def render(self, state: Array) -> np.ndarray:
        return rendering.as_in_gymnasium("CartPole-v1", state)

    def _observe(self, state: Array) -> Array:
        return state


class CartPoleNoVel(CartPole):
    """CartPole with the velocities hidden: the observation is (position, angle)."""

    observation_space = symmetric_box(2 * _MAX_POSITION, 2 * _MAX_ANGLE)

    def _observe(self, state: Array) -> Array:
        return state[::2]

"""Rock an underpowered car out of a valley (Moore, 1990)."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from jaxrl.arrays import floats
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs import rendering
from jaxrl.envs.builtin.geometry import symmetric_box
from jaxrl.interfaces.protocols import Step

_LEFT, _RIGHT = -1.2, 0.6
_MAX_SPEED = 0.07


class _Valley(Record):
    force: Scalar
    goal: Scalar
    gravity: Scalar = 0.0025

    observation_space = Box(np.array([_LEFT, -_MAX_SPEED], np.float32), np.array([_RIGHT, _MAX_SPEED], np.float32))

    def reset(self, key: Key) -> tuple[Array, Array]:
        state = jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def _drive(self, state: Array, throttle: Array) -> tuple[Array, Array]:
        """The next state, and whether the car has arrived."""
        acceleration = throttle * self.force - self.gravity * jnp.cos(3 * state[0])
        velocity = jnp.clip(state[1] + acceleration, -_MAX_SPEED, _MAX_SPEED)
        position = jnp.clip(state[0] + velocity, _LEFT, _RIGHT)
        velocity = jnp.where(position <= _LEFT, jnp.maximum(velocity, 0.0), velocity)
        return jnp.stack([position, velocity]), (position >= self.goal) & (velocity >= 0)


class MountainCar(_Valley):
    """Gymnasium's MountainCar-v0. State and observation are (position, velocity)."""

    force: Scalar = 0.001
    goal: Scalar = 0.5

    action_space = Discrete(3)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        state, arrived = self._drive(state, floats(action - 1))
        return state, Step(obs=state, reward=-1.0, terminated=arrived)

    def render(self, state: Array) -> np.ndarray:
        return rendering.as_in_gymnasium("MountainCar-v0", state)


class MountainCarContinuous(_Valley):
    """Gymnasium's MountainCarContinuous-v0. State and observation are (position, velocity)."""

    force: Scalar = 0.0015
    goal: Scalar = 0.45

    action_space = symmetric_box(1.0)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        state, arrived = self._drive(state, jnp.clip(action[0], -1.0, 1.0))
        return state, Step(obs=state, reward=jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, terminated=arrived)

    def render(self, state: Array) -> np.ndarray:
        return rendering.as_in_gymnasium("MountainCarContinuous-v0", state)

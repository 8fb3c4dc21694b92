"""Swing up a chain of two links with a motor at the middle joint (Sutton, 1996)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete

from jaxrl.arrays import floats
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs import rendering
from jaxrl.envs.builtin.geometry import symmetric_box, wrap_angle
from jaxrl.interfaces.protocols import Step

_MAX_SPINS = (4 * math.pi, 9 * math.pi)


class Acrobot(Record):
    """Gymnasium's Acrobot-v1. The state is both joints' angles, then their angular velocities. The links are alike."""

    gravity: Scalar = 9.8
    link_mass: Scalar = 1.0
    link_length: Scalar = 1.0
    link_inertia: Scalar = 1.0
    torque: Scalar = 1.0
    dt: Scalar = 0.2

    observation_space = symmetric_box(1.0, 1.0, 1.0, 1.0, *_MAX_SPINS)
    action_space = Discrete(3)

    def reset(self, key: Key) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, _observe(state)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        torque = floats(action - 1) * self.torque
        # One step of the classical Runge-Kutta method.
        slopes = [self._slope(state, torque)]
        for fraction in (0.5, 0.5, 1.0):
            slopes.append(self._slope(state + fraction * self.dt * slopes[-1], torque))
        state = state + self.dt * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3]) / 6

        limits = jnp.array(_MAX_SPINS)
        state = jnp.concatenate([wrap_angle(state[:2]), jnp.clip(state[2:], -limits, limits)])
        is_up = jnp.cos(state[0]) + jnp.cos(state[0] + state[1]) < -1.0
        return state, Step(obs=_observe(state), reward=jnp.where(is_up, 0.0, -1.0), terminated=is_up)

    def render(self, state: Array) -> np.ndarray:
        return rendering.as_in_gymnasium("Acrobot-v1", state)

    def _slope(self, state: Array, torque: Array) -> Array:
        """The state's rate of change, from M(angles) accelerations = forces."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        mass, length = self.link_mass, self.link_length
        own = mass * length**2 / 4 + self.link_inertia
        coupling = mass * length**2 / 2
        m11 = 2 * own + mass * length**2 + 2 * coupling * jnp.cos(elbow)
        m12 = own + coupling * jnp.cos(elbow)

        weight, swing = mass * self.gravity * length / 2, coupling * jnp.sin(elbow)
        lower_pull = weight * jnp.sin(shoulder + elbow)
        f1 = swing * elbow_spin * (elbow_spin + 2 * shoulder_spin) - 3 * weight * jnp.sin(shoulder) - lower_pull
        f2 = torque - swing * shoulder_spin**2 - lower_pull
        accelerations = jnp.stack([own * f1 - m12 * f2, m11 * f2 - m12 * f1]) / (m11 * own - m12**2)
        return jnp.concatenate([state[2:], accelerations])


def _observe(state: Array) -> Array:
    shoulder, elbow, *spins = state
    return jnp.stack([jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *spins])

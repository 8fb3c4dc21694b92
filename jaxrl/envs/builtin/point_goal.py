"""A family of tasks: walk to a goal that cannot be seen."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs.builtin.geometry import symmetric_box
from jaxrl.interfaces.protocols import Step


class PointGoal(Record):
    """A point starts at the origin of a plane, and observes where it is (after Finn et al., 2017).

    It moves by `speed` times the action, and earns minus its squared distance from the goal.
    """

    goal_x: Scalar = 0.5
    goal_y: Scalar = 0.5
    speed: Scalar = 0.1

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = symmetric_box(1.0, 1.0)

    def sample_task(self, key: Key) -> "PointGoal":
        """The goal is uniform in the square from -1 to 1."""
        x, y = jax.random.uniform(key, (2,), minval=-1.0, maxval=1.0)
        return self.replace(goal_x=x, goal_y=y)

    def reset(self, key: Key) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        state += self.speed * jnp.clip(action, -1.0, 1.0)
        return state, Step(obs=state, reward=-jnp.square(state - jnp.array([self.goal_x, self.goal_y])).sum())

"""A mass to be pushed to a goal, with several rewards for the one task."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.interfaces.protocols import Step
from jaxrl.messages import names

_DT = 0.1
_NEAR = 0.05


class PointMass(Record):
    """The observation is (position, velocity, goal), each with `dimensions` numbers, and standard normal at first.

    Its model and its three rewards are methods, which take batches, for use with `jaxrl.rewards`.

    Attributes:
        reward: The one that `step` gives: "dense", "sparse" or "shaped".
        gamma: Of the shaping.
    """

    dimensions: int = static(default=1)
    reward: str = static(default="dense")
    gamma: Scalar = 0.99

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimensions", validate.size("dimensions", self.dimensions))
        names.look_up("reward", self.reward, dict.fromkeys(("dense", "sparse", "shaped")))

    @property
    def observation_space(self) -> Box:
        return Box(-np.inf, np.inf, (3 * self.dimensions,))

    @property
    def action_space(self) -> Box:
        return Box(-1.0, 1.0, (self.dimensions,))

    def reset(self, key: Key) -> tuple[Array, Array]:
        state = jax.random.normal(key, (3 * self.dimensions,), jnp.float32)
        return state, state

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, Step]:
        after = self.dynamics(state, action)
        reward = getattr(self, f"{self.reward}_reward")(
            Steps(obs=state[None], actions=action[None], next_obs=after[None])
        )
        return after, Step(obs=after, reward=reward)

    def dynamics(self, obs: Array | np.ndarray, actions: Array | np.ndarray) -> Array:
        """p' = p + 0.1 v, and v' = v + 0.1 clip(a, -1, 1)."""
        position, velocity, goal = jnp.split(obs, 3, axis=-1)
        return jnp.concatenate(
            [position + _DT * velocity, velocity + _DT * jnp.clip(actions, -1.0, 1.0), goal], axis=-1
        )

    def dense_reward(self, steps: Steps) -> Array:
        """-|p' - goal| - |a|^2."""
        return -_distance(steps.next_obs) - jnp.square(steps.actions).sum(-1)

    def sparse_reward(self, steps: Steps) -> Array:
        """1 within 0.05 of the goal, less |a|^2."""
        return jnp.where(_distance(steps.next_obs) < _NEAR, 1.0, 0.0) - jnp.square(steps.actions).sum(-1)

    def shaped_reward(self, steps: Steps) -> Array:
        """The sparse one, shaped with the potential -10 |p - goal|."""
        return self.sparse_reward(steps) + 10 * (_distance(steps.obs) - self.gamma * _distance(steps.next_obs))


def _distance(obs: Array) -> Array:
    position, _, goal = jnp.split(obs, 3, axis=-1)
    return jnp.linalg.norm(position - goal, axis=-1)

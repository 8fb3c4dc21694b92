"""The smallest task that needs hindsight."""

import jax
import jax.numpy as jnp
from gymnasium.spaces import Dict, Discrete, MultiBinary

from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key
from jaxrl.interfaces.protocols import Step

_State = tuple[dict[str, Array], Array]  # The observation, and the steps so far.


class BitFlip(Record):
    """Make random bits equal a random goal, one flip a step, within `bits` steps (Andrychowicz et al., 2017).

    Each step that leaves them unequal earns -1. Reaching the goal earns 0, and ends the episode.
    """

    bits: int = static(default=20)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", validate.size("bits", self.bits))

    @property
    def observation_space(self) -> Dict:
        return Dict(achieved_goal=MultiBinary(self.bits), desired_goal=MultiBinary(self.bits))

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.bits)

    def reset(self, key: Key) -> tuple[_State, dict[str, Array]]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.bits))
        goal = goal.at[0].set(goal[0] ^ (bits == goal).all())
        obs = {"achieved_goal": bits.astype(jnp.int8), "desired_goal": goal.astype(jnp.int8)}
        return (obs, jnp.int32(0)), obs

    def step(self, key: Key, state: _State, action: Array) -> tuple[_State, Step]:
        bits = state[0]["achieved_goal"] ^ jax.nn.one_hot(action, self.bits, dtype=jnp.int8)
        obs, goal, time = state[0] | {"achieved_goal": bits}, state[0]["desired_goal"], state[1] + 1
        reached = self.compute_terminated(bits, goal, {})
        return (obs, time), Step(
            obs=obs,
            reward=self.compute_reward(bits, goal, {}),
            terminated=reached,
            truncated=time >= self.bits,
            info={"is_success": reached},
        )

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        """For hindsight replay, as in Gymnasium-Robotics."""
        return jnp.where(self.compute_terminated(achieved_goal, desired_goal, info), 0.0, -1.0)

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        """Whether the goal is reached."""
        return (achieved_goal == desired_goal).all(-1)

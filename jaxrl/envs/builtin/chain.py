"""A task that dithering cannot explore."""

import jax.numpy as jnp
from gymnasium.spaces import Box, Discrete

from jaxrl.arrays import floats
from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key
from jaxrl.interfaces.protocols import Step


class Chain(Record):
    """`length` states in a row, of which the second is the start (Osband et al., 2016). Action 0 goes left, 1 right.

    Each step that ends in the first state earns 0.001, and in the last 1. An episode is cut short after `length` + 8
    steps, so the best return is 11. In state i, the first i + 1 elements of the observation are 1.
    """

    length: int = static(default=40)

    action_space = Discrete(2)

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", validate.size("length", self.length, minimum=3))

    @property
    def observation_space(self) -> Box:
        return Box(0.0, 1.0, (self.length,))

    def reset(self, key: Key) -> tuple[tuple[int, int], Array]:
        return (1, 0), self._observe(1)

    def step(self, key: Key, state: tuple[Array, Array], action: Array) -> tuple[tuple[Array, Array], Step]:
        place, time = jnp.clip(state[0] + 2 * action - 1, 0, self.length - 1), state[1] + 1
        reward = 0.001 * floats(place == 0) + floats(place == self.length - 1)
        return (place, time), Step(obs=self._observe(place), reward=reward, truncated=time >= self.length + 8)

    def _observe(self, place: Array | int) -> Array:
        return jnp.float32(jnp.arange(self.length) <= place)

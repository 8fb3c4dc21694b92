"""POPGym's RepeatPrevious (Morad et al., 2023), compiled. The defaults are those of RepeatPreviousMedium."""

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete

import jaxrl
from jaxrl.envs import Step


class RepeatPrevious(jaxrl.Record):
    """Shows the suits of a shuffled deck in turn. The right action is the suit of the `k`-th latest card.

    The best return is 1, and random play has -0.5.
    """

    decks: int = jaxrl.static(default=2)
    k: int = jaxrl.static(default=32)

    observation_space = Discrete(4)
    action_space = Discrete(4)

    def reset(self, key):
        suits = jax.random.permutation(key, jnp.arange(52 * self.decks) % 4)
        return (suits, jnp.int32(1)), suits[0]

    def step(self, key, state, action):
        suits, dealt = state
        sign = jnp.where(action == suits[dealt - self.k], 1.0, -1.0)
        reward = jnp.where(dealt >= self.k, sign / (len(suits) - self.k), 0.0)
        return (suits, dealt + 1), Step(obs=suits[dealt], reward=reward, terminated=dealt + 1 == len(suits))

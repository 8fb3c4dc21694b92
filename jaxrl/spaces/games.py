"""Games: environments in which two players take turns, though not necessarily in alternation.

The observation is a `Dict` of what the player to move sees, and says who that is under `KEY`. Networks are not shown
that key. Each step gives a reward to each player, which a rollout keeps as its `member_rewards`.
"""

from typing import TYPE_CHECKING

from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple

from jaxrl.core.plain_types import PyTree

if TYPE_CHECKING:  # Workers import this module without JAX.
    from jaxrl.core.types import Array

KEY = "player_to_move"
PLAYERS = Discrete(2)


def is_game(observation_space: Space) -> bool:
    return isinstance(observation_space, Dict) and observation_space.spaces.get(KEY) == PLAYERS


def rewarded(observation_space: Space, action_space: Space) -> Space:
    """The space whose parts may each have a reward: a team's actions, or those of a game's two players."""
    return Tuple([action_space] * 2) if is_game(observation_space) else action_space


def player_to_move(obs: PyTree) -> "Array":
    """Whose turn it is in a game's observations: 0 or 1."""
    import jax.numpy as jnp

    return jnp.asarray(obs[KEY])


def player_rewards(rewards: PyTree) -> "Array":
    """[..., 2] both players' rewards, from a game's `Step.reward` or `Rollout.member_rewards`."""
    import jax.numpy as jnp

    if not isinstance(rewards, dict):
        raise ValueError(f"a task that observes {KEY!r} is a game, so each step's reward must be a pair, by player.")
    return jnp.stack([rewards[0], rewards[1]], axis=-1)

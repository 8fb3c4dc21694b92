"""The smallest board game that is worth a search."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary

from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key
from jaxrl.interfaces.protocols import Step
from jaxrl.spaces import games, masks

_CELLS = np.arange(9).reshape(3, 3)
_LINES = np.array([*_CELLS, *_CELLS.T, _CELLS.diagonal(), np.fliplr(_CELLS).diagonal()])


class TicTacToe(Record):
    """A game for two players, whose actions number the cells row by row. Best play is a draw.

    "obs" has a plane of the mover's marks and one of the other's. The winner earns 1 and the loser -1. A move to a cell
    that is taken loses.
    """

    observation_space = Dict({"obs": MultiBinary((3, 3, 2)), masks.KEY: MultiBinary(9), games.KEY: Discrete(2)})
    action_space = Discrete(9)

    def reset(self, key: Key) -> tuple[Array, dict[str, Array]]:
        return (marks := jnp.zeros((9, 2), bool)), _observe(marks)

    def step(self, key: Key, marks: Array, action: Array) -> tuple[Array, Step]:
        cell, sign = (jnp.arange(9, dtype=action.dtype) == action) & ~marks.any(1), 1 - 2 * _player(marks)
        own = marks[:, 0] | cell
        outcome = jnp.where(cell.any(), own[_LINES].all(1).any().astype(jnp.int32), -1)
        marks = jnp.stack([marks[:, 1], own], axis=1)
        reward = (sign * outcome, -sign * outcome)
        return marks, Step(obs=_observe(marks), reward=reward, terminated=(outcome != 0) | marks.any(1).all())


def _player(marks: Array) -> Array:
    return marks.sum(dtype=jnp.int32) % 2


def _observe(marks: Array) -> dict[str, Array]:
    return {"obs": marks.reshape(3, 3, 2), masks.KEY: ~marks.any(1), games.KEY: _player(marks)}

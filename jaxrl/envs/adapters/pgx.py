"""Pgx's games for one player: 2048, and the five of MinAtar."""

from typing import Any

import jax
from gymnasium.spaces import Discrete

from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import wrappers
from jaxrl.envs.vector import JaxEnv, from_jax
from jaxrl.interfaces.protocols import Step
from jaxrl.messages import names
from jaxrl.spaces import HasSpec, Spec, masks
from jaxrl.system import extras

_STANDARD = ("current_player", "legal_action_mask", "observation", "rewards", "terminated", "truncated")


class _Task(HasSpec, Record):
    env: Any = static()
    spec: Spec = static()

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        state = self.env.init(key)
        return state, _observe(self.env.id, state)

    def step(self, key: Key, state: PyTree, action: Array) -> tuple[PyTree, Step]:
        state = self.env.step(state, action, key)
        obs = _observe(self.env.id, state)
        return state, Step(
            obs=obs, reward=state.rewards, terminated=state.terminated, truncated=state.truncated, info=_info(state)
        )


def from_pgx(env: Any, *, num_envs: int = 1, max_episode_steps: int | None = None) -> JaxEnv:
    """A Pgx game for one player. It is observed as `{"obs": ..., "action_mask": ...}`; MinAtar's need no mask."""
    if not isinstance(env, extras.load("pgx", extra="pgx").Env):
        raise TypeError(f"from_pgx needs a game such as pgx.make('2048'), but got {env!r}.")
    if env.num_players != 1:
        raise ValueError(f"{env.id} has {env.num_players} players, who take turns; jaxrl plays Pgx's games for one.")
    state = jax.eval_shape(env.init, jax.random.key(0))
    space = wrappers.widest_space(_observe(env.id, state))
    spec = Spec(observation_space=space, action_space=Discrete(state.legal_action_mask.size))
    return from_jax(_Task(env=env, spec=spec), num_envs=num_envs, max_episode_steps=max_episode_steps)


def make(name: str, /, *, num_envs: int, max_episode_steps: int | None, **settings: object) -> JaxEnv:
    """The settings go to the game's constructor."""
    library = extras.load("pgx", extra="pgx")
    names.look_up("Pgx game", name, dict.fromkeys(library.available_envs()))
    env = library.make(name)
    env = type(env)(**settings) if settings else env
    return from_pgx(env, num_envs=num_envs, max_episode_steps=max_episode_steps)


def _info(state: PyTree) -> dict[str, PyTree]:
    """Pgx has no `info`, so it is the step count, and the public fields that a game adds to its state."""
    own = {name: value for name, value in vars(state).items() if not name.startswith("_") and name not in _STANDARD}
    return own | {"step_count": state._step_count}


def _observe(game: str, state: PyTree) -> PyTree:
    if game.startswith("minatar-"):
        return state.observation
    return {"obs": state.observation, masks.KEY: state.legal_action_mask}

"""PettingZoo's parallel environments, as teams."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict

from jaxrl.core import extras, names, value_checks
from jaxrl.envs.adapters.gymnasium import from_gymnasium
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.origin import Keys

_ALL_TOGETHER = (
    "jaxrl needs every agent from an episode's first step to its last; keep the others going with a wrapper, such as "
    "SuperSuit's black_death."
)


def from_pettingzoo(
    factory: Callable[[], Any],
    *,
    num_envs: int = 1,
    processes: int = 0,
    max_episode_steps: int | None = None,
    drop_keys: str | Sequence[str] = (),
    allow_empty_mask: bool = False,
) -> PythonEnv:
    """A team, from a function that makes a new `ParallelEnv` at each call. The rest is as in `from_gymnasium`.

    Observations, actions and rewards are dicts by agent. An agent that joins or leaves in mid-episode is an error.
    """
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise TypeError("from_pettingzoo needs a function that makes the environment, such as a module's parallel_env.")
    return from_gymnasium(
        functools.partial(_Team, factory),
        num_envs=num_envs,
        processes=processes,
        max_episode_steps=max_episode_steps,
        drop_keys=drop_keys,
        allow_empty_mask=allow_empty_mask,
    )


def make(
    name: str,
    /,
    *,
    num_envs: int,
    max_episode_steps: int | None,
    processes: int = 0,
    drop_keys: Keys = (),
    **settings: Any,
) -> PythonEnv:
    """An environment from PettingZoo's registry. "module:id" imports a module that registers it."""
    pettingzoo = extras.load("pettingzoo", extra="pettingzoo")
    module, _, registered = name.rpartition(":")
    if module:
        __import__(module)
    entry = names.look_up("task", registered, pettingzoo.parallel_registry)
    factory = functools.partial(pettingzoo.make, "parallel", entry, **settings)
    return from_pettingzoo(
        factory, num_envs=num_envs, processes=processes, max_episode_steps=max_episode_steps, drop_keys=drop_keys
    )


class _Team(gymnasium.Env):
    def __init__(self, factory: Callable[[], Any]) -> None:
        self.team = env = factory()
        if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
            raise TypeError(f"{type(env).__name__} is not a ParallelEnv; pass parallel_env, and not env.")
        self.observation_space = Dict({name: env.observation_space(name) for name in env.possible_agents})
        self.action_space = Dict({name: env.action_space(name) for name in env.possible_agents})
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self.team.reset(seed=seed)
        if absent := [name for name in self.team.possible_agents if name not in self.team.agents]:
            raise ValueError(f"{absent[0]} is not there when the episode begins. {_ALL_TOGETHER}")
        return self._of_each(obs), {}

    def step(self, action: Any) -> Any:
        *outcome, infos = self.team.step(action)
        obs, rewards, terminated, truncated = map(self._of_each, outcome)
        for name in obs:
            value_checks.check_flags(np.sum(terminated[name]), np.sum(truncated[name]))
        endings = {name: "terminated" if terminated[name] else "truncated" * bool(truncated[name]) for name in obs}
        if len(set(endings.values())) > 1:
            left = max(endings, key=lambda name: len(endings[name]))
            raise ValueError(f"{left} was {endings[left]} before the rest of its team. {_ALL_TOGETHER}")
        return obs, rewards, all(terminated.values()), all(truncated.values()), infos

    def render(self) -> Any:
        return self.team.render()

    def close(self) -> None:
        self.team.close()

    def _of_each(self, values: dict[str, Any]) -> dict[str, Any]:
        if absent := [name for name in self.team.possible_agents if name not in values]:
            raise ValueError(f"{absent[0]} has left in mid-episode. {_ALL_TOGETHER}")
        return {name: values[name] for name in self.team.possible_agents}

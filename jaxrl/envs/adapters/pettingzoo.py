"""PettingZoo's parallel environments, as teams."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete

from jaxrl.core import extras, masks, names, teams, value_checks
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters.gymnasium import from_gymnasium
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.origin import Keys, checked_flag

_MAY_LEAVE = "pass members_leave=True, and train with MAPPO or IPPO."


def from_pettingzoo(
    factory: Callable[[], Any],
    *,
    num_envs: int = 1,
    processes: int = 0,
    max_episode_steps: int | None = None,
    drop_keys: str | Sequence[str] = (),
    allow_empty_mask: bool = False,
    members_leave: bool = False,
) -> PythonEnv:
    """A team, from a function that makes a new `ParallelEnv` at each call. The rest is as in `from_gymnasium`.

    Observations, actions and rewards are dicts by agent. An agent that joins in mid-episode is an error.

    Args:
        members_leave: Let agents end before their team. Each then observes a `Dict` with the further key
            "member_status", and one that has left keeps its final observation and earns 0.
    """
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise TypeError("from_pettingzoo needs a function that makes the environment, such as a module's parallel_env.")
    return from_gymnasium(
        functools.partial(_LeavingTeam if checked_flag("members_leave", members_leave) else _Team, factory),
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
    members_leave: bool = False,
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
        factory,
        num_envs=num_envs,
        processes=processes,
        max_episode_steps=max_episode_steps,
        drop_keys=drop_keys,
        members_leave=members_leave,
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
            raise ValueError(f"{absent[0]} is not there when the episode begins, and no agent may join later.")
        return self._of_each(obs), {}

    def step(self, action: Any) -> Any:
        *outcome, infos = self.team.step(action)
        obs, rewards, terminated, truncated = map(self._of_each, outcome)
        for name in obs:
            value_checks.check_flags(np.sum(terminated[name]), np.sum(truncated[name]))
        endings = {name: "terminated" if terminated[name] else "truncated" * bool(truncated[name]) for name in obs}
        if len(set(endings.values())) > 1:
            left = max(endings, key=lambda name: len(endings[name]))
            raise ValueError(f"{left} was {endings[left]} before the rest of its team; {_MAY_LEAVE}")
        return obs, rewards, all(terminated.values()), all(truncated.values()), infos

    def render(self) -> Any:
        return self.team.render()

    def close(self) -> None:
        self.team.close()

    def _of_each(self, values: dict[str, Any]) -> dict[str, Any]:
        if absent := [name for name in self.team.possible_agents if name not in values]:
            raise ValueError(f"{absent[0]} has left in mid-episode; {_MAY_LEAVE}")
        return {name: values[name] for name in self.team.possible_agents}


class _LeavingTeam(_Team):
    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__(factory)
        own = {name: self.team.observation_space(name) for name in self.team.possible_agents}
        self._is_dict = {name: isinstance(space, Dict) for name, space in own.items()}
        self.observation_space = Dict({name: Dict(self._with_status(name, own[name], Discrete(3))) for name in own})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        self._latest = {name: self._with_status(name, own, teams.ACTIVE) for name, own in obs.items()}
        return dict(self._latest), info

    def step(self, action: Any) -> Any:
        acting = [name for name, own in self._latest.items() if own[teams.STATUS] == teams.ACTIVE]
        obs, rewards, terminated, truncated, infos = self.team.step({name: action[name] for name in acting})
        for name in acting:
            if any(name not in values for values in (obs, rewards, terminated, truncated)):
                raise ValueError(f"{name} has left without a last observation, reward and flag.")
            value_checks.check_flags(np.sum(terminated[name]), np.sum(truncated[name]))
            status = teams.TERMINATED if terminated[name] else teams.TRUNCATED if truncated[name] else teams.ACTIVE
            own = self._with_status(name, obs[name], status)
            if status != teams.ACTIVE:  # The team goes on, so its policy is still asked for this member's action.
                own = copy.deepcopy(own)
                if masks.KEY in own and not np.any(own[masks.KEY]):
                    own[masks.KEY] = np.ones_like(own[masks.KEY])
            self._latest[name] = own
        statuses = {self._latest[name][teams.STATUS] for name in acting}
        is_cut = teams.ACTIVE not in statuses and teams.TRUNCATED in statuses
        earned = {name: rewards[name] if name in acting else 0.0 for name in self._latest}
        return dict(self._latest), earned, statuses == {teams.TERMINATED}, is_cut, infos

    def _with_status(self, name: str, own: PyTree, status: object) -> dict[str, PyTree]:
        return {**(own if self._is_dict[name] else {"obs": own}), teams.STATUS: status}

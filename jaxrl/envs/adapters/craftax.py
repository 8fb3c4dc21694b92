"""Craftax, below its own automatic reset. It has gymnax's older interface, with one flag for both kinds of ending."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.vector import JaxEnv, from_jax
from jaxrl.interfaces.protocols import Step
from jaxrl.messages import names
from jaxrl.spaces import HasSpec, Spec
from jaxrl.system import extras

_NAMES = ("Craftax-Classic-Pixels-v1", "Craftax-Classic-Symbolic-v1", "Craftax-Pixels-v1", "Craftax-Symbolic-v1")


class _Task(HasSpec, Record):
    env: Any = static()
    spec: Spec = static()
    params: PyTree
    sizes: object = static()  # The environment's `StaticEnvParams`, so that a run's folder knows them.

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: Key, state: PyTree, action: Array) -> tuple[PyTree, Step]:
        obs, state, reward, _, info = self.env.step_env(key, state, action, self.params)
        # With the clock turned back, only a real ending is left.
        terminated = self.env.is_terminal(state.replace(timestep=0), self.params)
        info = {name: value for name, value in info.items() if name != "discount"}
        return state, Step(obs=obs, reward=reward, terminated=terminated, info=info)


def is_one(env: object) -> bool:
    return any(cls.__module__ == "craftax.environment_base.environment_bases" for cls in type(env).__mro__)


def from_craftax(env: Any, params: PyTree, *, num_envs: int) -> JaxEnv:
    params = env.default_params if params is None else params
    seen = env.observation_space(params)
    space = Box(seen.low, seen.high, seen.shape, np.float32)
    spec = Spec(observation_space=space, action_space=Discrete(env.action_space(params).n))
    task = _Task(env=env, spec=spec, params=params, sizes=env.static_env_params)
    return from_jax(task, num_envs=num_envs, max_episode_steps=int(params.max_timesteps))


def make(name: str, /, *, num_envs: int, max_episode_steps: int | None, **settings: object) -> JaxEnv:
    """The settings are fields of the task's `EnvParams` or `StaticEnvParams`."""
    library = extras.load("craftax.craftax_env", extra="craftax")
    names.look_up("Craftax task", name, dict.fromkeys(_NAMES))
    env = library.make_craftax_env_from_name(name, auto_reset=False)
    params, sizes = env.default_params, env.static_env_params
    defaults = dataclasses.asdict(params) | dataclasses.asdict(sizes)
    for setting, value in settings.items():
        default = names.look_up(f"{name} setting", setting, defaults)
        if isinstance(default, float):
            settings[setting] = validate.number(setting, value)
        elif isinstance(default, tuple) and isinstance(value, list):
            settings[setting] = tuple(value)
    if max_episode_steps is not None:
        settings["max_timesteps"] = max_episode_steps
    params, sizes = (
        each.replace(**{key: value for key, value in settings.items() if hasattr(each, key)})
        for each in (params, sizes)
    )
    return from_craftax(type(env)(sizes), params, num_envs=num_envs)

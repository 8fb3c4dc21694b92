"""The built-in tasks, by name."""

import dataclasses
from typing import Any

from jaxrl.core import checks, names
from jaxrl.envs.acrobot import Acrobot
from jaxrl.envs.cartpole import CartPole
from jaxrl.envs.gridworld import GridWorld
from jaxrl.envs.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.pendulum import Pendulum
from jaxrl.envs.vector import VectorEnv, from_jax

# Each task with its time limit.
_TASKS: dict[str, tuple[Any, int]] = {
    "Acrobot-v1": (Acrobot(), 500),
    "CartPole-v1": (CartPole(), 500),
    "GridWorld-2x2-v0": (GridWorld(map="2x2"), 100),
    "GridWorld-4room-v0": (GridWorld(map="4-room"), 100),
    "GridWorld-v0": (GridWorld(), 100),
    "MountainCar-v0": (MountainCar(), 200),
    "MountainCarContinuous-v0": (MountainCarContinuous(), 999),
    "Pendulum-v1": (Pendulum(), 200),
}


def tasks() -> list[str]:
    """The names that `make` knows."""
    return list(_TASKS)


def make(name: str, *, num_envs: int = 1, max_episode_steps: int | None = None, **settings: Any) -> VectorEnv:
    """`num_envs` instances of a built-in task.

    Args:
        max_episode_steps: A time limit in place of the task's own.
        settings: Fields of the task's class, such as `gravity`.

    Example:
        >>> make("Pendulum-v1", num_envs=8, gravity=9.81).action_space
        Box(-2.0, 2.0, (1,), float32)
    """
    task, limit = names.look_up("task", name, _TASKS)
    fields = {field.name: field for field in dataclasses.fields(task)}
    for setting, value in settings.items():
        if not names.look_up(f"{name} setting", setting, fields).metadata.get("static"):
            settings[setting] = checks.number(setting, value)
    limit = limit if max_episode_steps is None else max_episode_steps
    return from_jax(task.replace(**settings), num_envs=num_envs, max_episode_steps=limit)

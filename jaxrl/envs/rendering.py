"""Pictures of environments, as [H, W, 3] arrays of bytes."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space

from jaxrl import spaces
from jaxrl.core.types import PyTree
from jaxrl.interfaces.protocols import Environment
from jaxrl.system import extras


def draw(task: Environment, state: PyTree) -> np.ndarray:
    if not hasattr(task, "render"):
        raise TypeError("this environment has no render(state); pass render=, a function from its state to a frame.")
    return task.render(state)


def as_in_gymnasium(name: str, state: PyTree) -> np.ndarray:
    """A classic task's state, drawn by Gymnasium's version of the task."""
    twin = _twin(name)
    twin.state = np.asarray(state, np.float64)
    return twin.render()


def from_host(rendered: object, space: Space, obs: PyTree) -> np.ndarray:
    """What a Python environment drew; or else its observation, if that is a stack of grey frames as in Atari."""
    if isinstance(rendered, np.ndarray):
        return rendered
    if (axis := spaces.stack_axis(space)) is not None and obs.dtype == np.uint8 and obs.ndim == 3:
        return np.stack([np.take(obs, -1, axis)] * 3, axis=-1)
    raise ValueError("the environment draws no frames; make it with render_mode='rgb_array', or pass render=.")


@functools.cache
def _twin(name: str) -> Any:
    extras.load("pygame", extra="video")
    twin = gymnasium.make(name, render_mode="rgb_array").unwrapped
    twin.reset()
    return twin

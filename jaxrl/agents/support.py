"""Which agent serves which action space."""

from collections.abc import Callable

from gymnasium import Space
from gymnasium.spaces import Discrete

from jaxrl.core.actions import is_bounded_box
from jaxrl.core.spaces import Spec

_SERVES: dict[str, Callable[[Space], bool]] = {
    "APPO": lambda space: True,
    "DDPG": is_bounded_box,
    "DQN": lambda space: isinstance(space, Discrete),
    "MemoryDDPG": is_bounded_box,
    "PPO": lambda space: True,
    "SAC": lambda space: isinstance(space, Discrete) or is_bounded_box(space),
    "TD3": is_bounded_box,
}


def agents_for(action_space: Space) -> list[str]:
    """The names of the agents that can act in this space."""
    return [name for name, serves in _SERVES.items() if serves(action_space)]


def check(agent: object, spec: Spec) -> None:
    """Refuse an action space that the agent cannot serve, and say which can. One that is not listed serves all."""
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must be a jaxrl.Spec, such as env.spec, but is a {type(spec).__name__}.")
    name = next((cls.__name__ for cls in type(agent).__mro__ if cls.__name__ in _SERVES), None)
    able = agents_for(spec.action_space)
    if name is not None and name not in able:
        choice = " or ".join(filter(None, [", ".join(able[:-1]), able[-1]]))
        raise ValueError(f"{name} cannot act in {spec.action_space}; use {choice}.")

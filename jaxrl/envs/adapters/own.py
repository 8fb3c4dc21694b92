"""The user's own class or function, by a name such as "battery.py:Battery"."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import gymnasium

from jaxrl.core.record import Record
from jaxrl.core.types import PyTree
from jaxrl.envs import own_code
from jaxrl.envs.adapters.gymnasium import from_gymnasium
from jaxrl.envs.adapters.pettingzoo import from_pettingzoo
from jaxrl.envs.host import instances
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.named_wrappers import Wrap
from jaxrl.envs.origin import Keys
from jaxrl.envs.vector import JaxEnv, from_jax
from jaxrl.messages import names

_BACKENDS = (None, "jaxrl", "gymnasium", "pettingzoo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnTask:
    """`factory` makes one instance, with the settings."""

    factory: Callable[[], PyTree]
    backend: str

    def make(
        self,
        wrap: Wrap | None,
        *,
        num_envs: int,
        max_episode_steps: int | None,
        processes: int = 0,
        drop_keys: Keys = (),
    ) -> JaxEnv | PythonEnv:
        """`wrap` is for an instance in Python."""
        if self.backend == "jaxrl":
            task = made = self.factory()
            if isinstance(made, JaxEnv):
                task, max_episode_steps = made.task, max_episode_steps or made.max_episode_steps
            return from_jax(task, num_envs=num_envs, max_episode_steps=max_episode_steps)
        adapter = from_pettingzoo if self.backend == "pettingzoo" else from_gymnasium
        factory = functools.partial(wrap, self.factory) if wrap else self.factory
        return adapter(
            factory, num_envs=num_envs, processes=processes, max_episode_steps=max_episode_steps, drop_keys=drop_keys
        )


def resolve(name: str, settings: Mapping[str, object], backend: str | None) -> OwnTask | str:
    """Import what comes before a colon. What follows is a class or function there, or else an id that it registers."""
    source, _, inner = name.rpartition(":")
    if not source or backend not in _BACKENDS:
        if name.endswith(".py"):
            raise ValueError(f"say which class or function of {name} makes the environment, as in {name}:MyEnv.")
        return name
    known = own_code.callables_of(own_code.imported(source))
    if inner in gymnasium.registry or not inner.isidentifier() or (backend == "pettingzoo" and inner not in known):
        return inner
    function = names.look_up(f"class or function in {source}", inner, known)
    # A video asks for a `render_mode`, but the class may have it as an attribute.
    given = {key: x for key, x in settings.items() if key != "render_mode" or own_code.takes(function, key)}
    own_code.check_arguments(inner, function, given)
    factory = functools.partial(own_code.call, function, **given)
    return OwnTask(factory=factory, backend=backend or _backend_of(function, factory))


def _backend_of(function: Callable[..., PyTree], factory: Callable[[], PyTree]) -> str:
    if isinstance(function, type):
        kind = function
    else:
        kind = type(made := factory())
        instances.close(made)
    if issubclass(kind, PythonEnv):
        raise TypeError("the function must return the Gymnasium environment itself, without from_gymnasium or make.")
    if issubclass(kind, Record):
        return "jaxrl"
    return "pettingzoo" if any(base.__module__.startswith("pettingzoo.") for base in kind.__mro__) else "gymnasium"

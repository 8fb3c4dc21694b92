"""The axes of a sweep, and the agent and the environment at each of its points."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl.core import validate
from jaxrl.envs import registry
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import JaxEnv
from jaxrl.interfaces.protocols import AnyAgent
from jaxrl.messages import names
from jaxrl.storage import sweep_folder
from jaxrl.storage.fingerprint import describe
from jaxrl.storage.sweep_folder import POINT, TASK

Axes: TypeAlias = dict[str, tuple[Any, ...]]
Settings: TypeAlias = Mapping[str, object]
EnvSource: TypeAlias = Env | Callable[..., Env]

_MOST_MEMBERS = 2**20


def axes_of(
    agent: AnyAgent, grid: Mapping[str, Iterable[object]], points: Sequence[Settings] | None, seeds: int | Sequence[int]
) -> Axes:
    """The points, if there are any; then the grid's settings; then the seeds."""
    if not isinstance(grid, Mapping):
        raise TypeError(
            f"grid must be like {{'learning_rate': [1e-4, 1e-3]}}, but is {grid!r}; a list goes in points=."
        )
    axes: Axes = {}
    if points is not None:
        if not isinstance(points, Sequence) or not all(isinstance(point, Mapping) for point in points):
            raise TypeError(f"points must be like [{{'gamma': 0.9, 'n_step': 3}}, ...], but is {points!r}.")
        if both := [name for point in points for name in point if name in grid]:
            raise ValueError(f"{both[0]} is in both grid and points; keep it in one.")
        axes[POINT] = tuple(_check(agent, point) for point in points)
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid[{name!r}] must be a list of values, but is {values!r}.")
        listed = values.tolist() if isinstance(values, np.ndarray | jax.Array) else values
        axes[name] = tuple(_check(agent, {name: value})[name] for value in listed)
    every = seeds if isinstance(seeds, Iterable) else range(validate.count("seeds", seeds))
    some = list(itertools.islice(every, _MOST_MEMBERS + 1))
    if len(some) * math.prod(map(len, axes.values())) > _MOST_MEMBERS:
        raise ValueError(f"seeds and grid make over {_MOST_MEMBERS:,} runs; for one given seed, pass seeds=[seed].")
    axes["seed"] = tuple(validate.seed("each seed", seed) for seed in np.asarray(some).tolist())
    for name, values in sweep_folder.written_axes(axes).items():
        if not values or len({json.dumps(value, sort_keys=True) for value in values}) < len(values):
            raise ValueError(f"{name} needs one or more values that can be told apart, but has {values}.")
    return axes


def members(axes: Axes) -> Iterator[tuple[dict[str, object], dict[str, object], int]]:
    """For each member in order, the agent's settings, the task's settings and the seed."""
    for *values, seed in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=False))
        yield *_split(chosen.pop(POINT, {}) | chosen), seed


def agent_with(agent: Any, settings: Settings) -> Any:
    return dataclasses.replace(agent, **settings) if settings else agent


def env_with(env: EnvSource, settings: Settings) -> Env:
    """The environment with these of its task's settings."""
    if callable(env) and not isinstance(env, Env | type):
        registry.check(made := env(**settings))
        return made
    registry.check(env)
    assert isinstance(env, Env)
    if not settings:
        return env
    advice = "pass as env a function from the task's settings to an environment."
    if env._origin is None:
        raise ValueError(f"only the task of an environment straight from jaxrl.make can be changed; {advice}")
    options = dict(vars(env._origin))
    name, own = options.pop("name"), options.pop("settings")
    if isinstance(env, JaxEnv) and describe(env.task) != describe(registry.make_with(name, own, **options).task):
        raise ValueError(f"this {name} was changed after jaxrl.make, which making it again would undo; {advice}")
    return registry.make_with(name, own | dict(settings), num_envs=env.num_envs, **options)


def _split(settings: Settings) -> tuple[dict[str, object], dict[str, object]]:
    of_task = {name.removeprefix(TASK): value for name, value in settings.items() if str(name).startswith(TASK)}
    return {name: value for name, value in settings.items() if not str(name).startswith(TASK)}, of_task


def _check(agent: Any, settings: Settings) -> dict[str, object]:
    """With the values in the form that the agent keeps them in."""
    of_agent, of_task = _split(settings)
    if odd := [name for name in of_task if not name.isidentifier()]:
        raise ValueError(f"{TASK}{odd[0]} must name one of the task's settings, as in {TASK}gravity.")
    for name in of_agent:
        fields = dict.fromkeys(field.name for field in dataclasses.fields(agent) if field.init)
        if name not in fields:
            raise ValueError(f"{names.unknown('setting', name, fields)} A task's setting is written {TASK}{name}.")
    changed = agent_with(agent, of_agent)
    return {name: getattr(changed, name) if name in of_agent else value for name, value in settings.items()}

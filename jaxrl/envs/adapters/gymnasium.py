"""Gymnasium's environments, and any that follow its interface."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from jaxrl import spaces
from jaxrl.core import validate
from jaxrl.core.types import Table
from jaxrl.envs.adapters import atari, envpool, suites
from jaxrl.envs.host import empty_masks, final_observations, instances, workers
from jaxrl.envs.host.attributes import constructor_attributes
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.host.instances import Factory, Instances
from jaxrl.envs.host.pool import Pool, claimed
from jaxrl.envs.host.vectorized import Vectorized, errors_awaited, mode_of
from jaxrl.envs.named_wrappers import Wrap
from jaxrl.envs.origin import Keys, Origin, check_flag, check_keys
from jaxrl.spaces import Spec, StackedBox
from jaxrl.system import extras

# Wrappers that pass observations on untouched, one for each step.
_TRANSPARENT = (
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)
# Wrappers that change nothing that an agent meets, or nothing but the time limit.
_ONLOOKERS = (
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
)
_RUNNING = "update_running_mean"
# The wrappers, the attribute that holds their statistics, what goes wrong, and the setting that replaces them.
_NORMALIZERS = (
    (
        (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
        "obs_rms",
        "evaluation, a resumed run and a saved policy would meet other observations than training did",
        "normalize_observations",
    ),
    (
        (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
        "return_rms",
        "the reported returns would be scaled, and differently in evaluation",
        "normalize_rewards",
    ),
)


def from_gymnasium(
    source: Any,
    *,
    num_envs: int | None = None,
    processes: int = 0,
    max_episode_steps: int | None = None,
    drop_keys: str | Sequence[str] = (),
    allow_empty_mask: bool = False,
) -> PythonEnv:
    """A Python environment that follows Gymnasium's interface.

    Args:
        source: An id; a factory, which is a function or class that makes a new instance at each call; an instance;
            a list of factories or of instances; or a vector environment, or a factory of one. A factory is called
            once here, to read the spaces. What you pass as an instance is never closed.
        num_envs: How many instances to make from an id or a factory; by default 1.
        processes: How many subprocesses to share those out among; 0 steps them in this one.
        max_episode_steps: A time limit. It takes the place of an id's own.
        drop_keys: Keys of a `Dict` observation to leave out, such as "mission"; "a.b" is the key b within a.
        allow_empty_mask: Take an action mask that allows nothing as allowing everything, rather than as an error.

    Example:
        >>> from_gymnasium(lambda: gymnasium.make("FrozenLake-v1"), num_envs=4).observation_space
        Discrete(16)
    """
    size = None if num_envs is None else validate.size("num_envs", num_envs)
    limit = None if max_episode_steps is None else validate.count("max_episode_steps", max_episode_steps)
    if validate.count("processes", processes, minimum=0) and os.name != "posix":
        raise ValueError("processes needs Linux or macOS; pass a gymnasium.vector.AsyncVectorEnv instead.")
    keys, refills = check_keys("drop_keys", drop_keys), check_flag("allow_empty_mask", allow_empty_mask)
    if isinstance(source, str):
        origin = Origin(
            name=source,
            backend="gymnasium",
            max_episode_steps=limit,
            processes=processes,
            settings={},
            drop_keys=keys,
            allow_empty_mask=refills,
        )
        env = make(source, num_envs=size or 1, max_episode_steps=limit, processes=processes, drop_keys=keys)
        env = dataclasses.replace(env, _origin=origin)
    else:
        env = _from_objects(source, size, processes, limit, keys)
    return empty_masks.allowing(env) if refills else env


def _from_objects(source: object, size: int | None, processes: int, limit: int | None, keys: Keys) -> PythonEnv:
    is_list = isinstance(source, list | tuple)
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or len({_is_factory(each) for each in sources}) != 1:
        raise TypeError("a list must hold either factories or instances, and at least one.")
    if not _is_factory(sources[0]):
        if processes:
            raise ValueError("an instance cannot move to another process; pass a factory, such as lambda: MyEnv().")
        for env in sources:
            _check_statistics(env)
        return dataclasses.replace(_borrowing(sources, size, limit, keys), **_identity(sources[0], limit))

    specs = []
    for factory in sources:
        with _closing(factory) as env:
            identity = _identity(env, limit)
            _check_statistics(env)
            if _is_vector(env):
                if processes or is_list:
                    raise ValueError("a factory of vector environments takes neither processes nor a list.")
                if type(env) is AsyncVectorEnv and os.name == "posix":  # Our own workers never hang on an error.
                    return _from_objects(list(env.env_fns), size, env.num_envs, limit, keys)
                vector = _vector_factory(factory, _vector_spec(env, size, limit, keys))
                return dataclasses.replace(vector, _factories=(factory,), **identity)
            specs.append(_spec(env, len(sources) if is_list else size or 1, keys))
    spec = _common(specs, size)
    factories = sources if is_list else sources * spec.num_envs

    def opener(size: int, seed: int, first: int) -> AbstractContextManager[Pool]:
        if processes:
            return workers.opened(factories[first : first + size], spec, limit, int(processes))
        return instances.opened(factories[first : first + size], spec, limit)

    return PythonEnv(spec=spec, _opener=opener, _factories=tuple(sources), _processes=int(processes), **identity)


def make(
    name: str,
    wrap: Wrap | None = None,
    /,
    *,
    num_envs: int,
    max_episode_steps: int | None,
    processes: int = 0,
    drop_keys: Keys = (),
    **settings: Any,
) -> PythonEnv:
    """An environment from Gymnasium's registry. The settings go to its constructor."""
    entry: Any = _entry(name)
    if entry.vector_entry_point == atari.ENTRY_POINT and atari.is_game(name):
        if processes:
            raise ValueError("Atari games run in ALE's own threads, so they take no processes.")
        if wrap:
            raise ValueError("Atari games have ALE's own preprocessing, so they take no wrappers.")
        if drop_keys:
            raise ValueError("drop_keys needs a Dict observation, but an Atari game's is a stack of frames.")
        return atari.make(entry, num_envs=num_envs, max_episode_steps=max_episode_steps, **settings)
    if isinstance(entry.entry_point, str) and entry.entry_point.startswith("__main__:"):  # Not a worker's `__main__`.
        entry = dataclasses.replace(entry, entry_point=load_env_creator(entry.entry_point))
    # The library has checks of its own, and Gymnasium's refuse values that it accepts.
    options: Table = {"max_episode_steps": max_episode_steps, "disable_env_checker": True} | settings
    try:
        factory = functools.partial(gymnasium.make, entry, **options)
        factory = functools.partial(wrap, factory) if wrap else factory
        return from_gymnasium(factory, num_envs=num_envs, processes=processes, drop_keys=drop_keys)
    except AssertionError:
        suites.check_robotics(entry)
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        for package, extra in (("MuJoCo", "mujoco"), ("Box2D", "box2d")):
            if f".envs.{extra}" in str(entry.entry_point):
                raise extras.missing(package, extra=extra) from error
        raise ModuleNotFoundError(str(error)) from error


def _entry(name: str) -> EnvSpec:
    module, _, registered = name.rpartition(":")
    if module:
        __import__(module)
    if registered not in gymnasium.registry:
        suites.register(registered)
    if registered not in gymnasium.registry:
        raise suites.unknown(registered, [*gymnasium.registry])
    return gymnasium.registry[registered]


def _borrowing(envs: list[Any], size: int | None, limit: int | None, keys: Keys) -> PythonEnv:
    if len(envs) == 1 and _is_vector(envs[0]):
        spec = _vector_spec(envs[0], size, limit, keys)
        return PythonEnv(spec=spec, _opener=lambda *_: _pool(envs[0], spec), _borrowed=(envs[0],))
    spec = _common([_spec(env, len(envs), keys) for env in envs], size)

    def opener(size: int, seed: int, first: int) -> AbstractContextManager[Pool]:
        return contextlib.closing(Instances(envs[:size], spec, limit))

    return PythonEnv(spec=spec, _opener=opener, _borrowed=tuple(envs))


def _vector_factory(factory: Factory, spec: Spec) -> PythonEnv:
    @contextlib.contextmanager
    def opener(size: int, seed: int, first: int) -> Iterator[Pool]:
        with _closing(factory) as env, _pool(env, spec) as pool:
            yield pool

    return PythonEnv(spec=spec, _opener=opener)


@contextlib.contextmanager
def _pool(env: VectorEnv, spec: Spec) -> Iterator[Pool]:
    inner = env.unwrapped
    with contextlib.ExitStack() as stack:
        pool: Instances | Vectorized = envpool.pool(env, spec) if envpool.is_pool(inner) else Vectorized(env, spec)
        if isinstance(inner, SyncVectorEnv) and mode_of(env) == AutoresetMode.SAME_STEP:
            if type(env) is SyncVectorEnv:
                pool = Instances(env.envs, spec, None)
            else:
                stack.enter_context(final_observations.copied(inner))
        elif isinstance(inner, AsyncVectorEnv):
            stack.enter_context(errors_awaited(inner))
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):  # These split actions in their batched space's order.
            stack.callback(setattr, inner, "action_space", inner.action_space)
            inner.action_space = _in_order_of(inner.single_action_space, inner.action_space)
        yield stack.enter_context(contextlib.closing(pool))


def _in_order_of(single: gymnasium.Space, batched: Any) -> gymnasium.Space:
    """Gymnasium sorts a `Dict`'s keys as it batches it."""
    if isinstance(single, Dict):
        return Dict([(key, _in_order_of(part, batched[key])) for key, part in single.items()])
    return Tuple(map(_in_order_of, single, batched)) if isinstance(single, Tuple) else batched


@contextlib.contextmanager
def _closing(factory: Factory) -> Iterator[Any]:
    env = factory()
    with claimed([env]):
        try:
            yield env
        except BaseException:
            if isinstance(getattr(env, "unwrapped", None), AsyncVectorEnv):  # Asking dead workers to stop would fail.
                with contextlib.suppress(Exception):
                    env.close(terminate=True)
                for process in env.unwrapped.processes:
                    process.kill()
                    process.join()
                env.unwrapped.closed = True
            else:
                instances.close(env)
            raise
        instances.close(env)


def _identity(env: object, limit: int | None) -> Table:
    """The fields of a `PythonEnv` by which a run's folder knows it."""
    return {"_kind": _kind(env, limit), "_attributes": _attributes(env), "_code": tuple(_code(env))}


def _code(env: object) -> Iterator[object]:
    """The classes of an instance's layers, the classes and functions that they hold, and its id's entry point."""
    inner = getattr(env, "team", env)
    for layer in (*_wrappers(env), inner := getattr(inner, "unwrapped", inner)):
        yield type(layer)
        for held in getattr(layer, "__dict__", {}).values():
            yield held if inspect.isfunction(held) or isinstance(held, functools.partial) else type(held)
    if isinstance(entry := getattr(inner, "spec", None), EnvSpec) and isinstance(entry.entry_point, str):
        module, _, name = entry.entry_point.partition(":")
        yield getattr(sys.modules.get(module), name, None)
    if isinstance(inner, SyncVectorEnv):
        yield from _code(inner.envs[0])


def _kind(env: object, limit: int | None) -> Table:
    """What can be known of an environment from outside: its class, wrappers, id and arguments, and time limit."""
    inner = getattr(env, "team", env)  # What `from_pettingzoo` holds.
    inner = getattr(inner, "unwrapped", inner)
    entry = getattr(env, "spec", None)
    kind: Table = {
        "class": type(inner).__name__,
        "max_episode_steps": limit or getattr(entry, "max_episode_steps", None),
    }
    if layers := [name for layer in _wrappers(env) if (name := type(layer).__name__) not in _ONLOOKERS]:
        kind["wrappers"] = layers
    if isinstance(entry, EnvSpec):
        kind |= {
            "id": entry.id,
            "arguments": {key: value for key, value in entry.kwargs.items() if key != "render_mode"},
        }
    return kind


def _attributes(env: object) -> dict[str, object]:
    inner = getattr(env, "team", env)
    layers = [layer for layer in _wrappers(env) if type(layer).__name__ not in _ONLOOKERS]
    return constructor_attributes([*layers, getattr(inner, "unwrapped", inner)])


def _wrappers(env: object) -> Iterator[object]:
    """From the outermost in."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env


def _check_statistics(env: object) -> None:
    """Running statistics in a wrapper are neither saved with a policy nor shared among instances."""
    inner = getattr(env, "unwrapped", env)
    envs = [env, *(inner.envs if isinstance(inner, SyncVectorEnv) else ())]
    for kinds, attribute, harm, setting in _NORMALIZERS:
        layers = (layer for each in envs for layer in _wrappers(each))
        is_running = any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers)
        if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", attribute)):
            is_running |= all(inner.call("has_wrapper_attr", _RUNNING)) and any(inner.get_attr(_RUNNING))
        if is_running:
            raise ValueError(
                f"{kinds[0].__name__} keeps running statistics in the environment, so {harm}. Remove the wrapper, and "
                f"set the agent's {setting}=True; or load fixed statistics, and set its {_RUNNING} = False."
            )


def _is_factory(source: object) -> bool:
    return isinstance(source, type) or (callable(source) and not hasattr(source, "step"))


def _is_vector(env: object) -> bool:
    return isinstance(env, VectorEnv)


def _spec(env: gymnasium.Env, size: int, keys: Keys) -> Spec:
    if missing := [name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(env, name)]:
        raise TypeError(f"{type(env).__name__} is not an environment: it lacks {', '.join(missing)}.")
    if hasattr(env, "num_envs") and (_is_vector(env) or hasattr(env, "step_wait")):
        raise TypeError(f"{type(env).__name__} holds several environments; pass one Gymnasium vector environment.")
    space = spaces.dropping(_observation_space(env), keys)
    return Spec(observation_space=space, action_space=env.action_space, num_envs=size)


def _vector_spec(env: Any, size: int | None, limit: int | None, keys: Keys) -> Spec:
    if limit is not None:
        raise ValueError("a vector environment sets its own time limit, so leave max_episode_steps out.")
    if isinstance(env.unwrapped, AsyncVectorEnv) and mode_of(env) == AutoresetMode.SAME_STEP:
        final_observations.check_survives_reset(env.unwrapped.env_fns[0])
    space = env.single_observation_space
    if type(env) is SyncVectorEnv:
        space = _observation_space(env.envs[0])
    elif f"{type(env).__module__}:{type(env).__name__}" == atari.ENTRY_POINT:
        warnings.warn("ALE clips the scores by default; jaxrl.make('ALE/...') reports whole ones.", stacklevel=5)
        space = StackedBox(space)
    elif envpool.is_pool(env):
        space = envpool.marked(space, env.config)
    space = spaces.dropping(space, keys)
    return _common([Spec(observation_space=space, action_space=env.single_action_space, num_envs=env.num_envs)], size)


def _common(specs: Sequence[Spec], size: int | None) -> Spec:
    if others := [spec for spec in specs if spec != specs[0]]:
        raise ValueError(f"all environments need the same spaces, but there are {specs[0]} and {others[0]}.")
    if size not in (None, specs[0].num_envs):
        raise ValueError(f"num_envs is {size}, but {specs[0].num_envs} were given; for more, pass one factory.")
    return specs[0]


def _observation_space(env: gymnasium.Env) -> gymnasium.Space:
    """The environment's own, with its stacks marked if they come straight from `FrameStackObservation`."""
    inner = env
    while isinstance(inner, _TRANSPARENT):
        inner = inner.env
    if type(inner) is not wrappers.FrameStackObservation:
        return env.observation_space
    marked = spaces.map_leaves(lambda leaf: StackedBox(leaf) if isinstance(leaf, Box) else leaf, env.observation_space)
    return spaces.from_tree(marked)

"""A run's settings as a flat table, which is also a config file; and its agent and environment, rebuilt from that.

What a config file has no use for is under "record". A setting that is code is `{"custom": its description}`.
"""

import contextlib
import functools
import platform
from importlib import metadata
from typing import Any, TypeAlias

from jaxrl.agents import BUILT_IN
from jaxrl.agents.common import config_text
from jaxrl.agents.common import registry as agents
from jaxrl.agents.common.hyperparameters import STANDARD, settings_of
from jaxrl.core import names
from jaxrl.core.spaces import Spec
from jaxrl.envs import registry
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.registry import Env
from jaxrl.storage import arguments, byte_scaling, integer_scaling
from jaxrl.storage.fingerprint import describe, differences, numbers_held, with_newer_fields
from jaxrl.storage.space_json import read_space, write_space

Table: TypeAlias = dict[str, Any]

_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "gymnasium")
_EXTRAS = (
    "ale-py",
    "box2d",
    "brax",
    "craftax",
    "envpool",
    "gymnasium-robotics",
    "gymnax",
    "highway-env",
    "jumanji",
    "minatar",
    "minigrid",
    "mujoco",
    "pgx",
    "playground",
)
_ORIGIN = ("task", "backend", "max_episode_steps", "task_settings")
_OBSERVING = ("drop_keys", "allow_empty_mask", "wrappers")  # A table has them only where they are set.
_SHAPE_A_POLICY = {"network", "actor_network", "activation", "memory"}


def table(agent: Any, env: Env | Spec, **options: Any) -> Table:
    """`options` are the seed, the steps and the intervals. An offline run may have only a `Spec`."""
    of_env = _of_env(env)
    record = {"horizon": options["steps"], "versions": dict(_versions())} | of_env.pop("record")
    record |= byte_scaling.record(agent) | integer_scaling.record(agent, env.observation_space)
    agent = _as_given(agent)
    if held := _arguments(agent, env):
        record["arguments"] = held
    return _of_agent(agent) | of_env | options | {"record": record}


def written(name: str, value: Any) -> Any:
    """One of an agent's settings, as JSON."""
    if value is None or isinstance(value, str | int | float | tuple):
        return describe(value)
    with contextlib.suppress(TypeError, ValueError):
        if getattr(value, "shape", None) == ():
            return value.item()
        if config_text.read(name, text := config_text.write(value)) == value:
            return text
    return {"custom": describe(value)}


def check_same(saved: Table, given: Table, agent: object, folder: object) -> None:
    """Refuse another agent, environment, seed, data or source. The steps, intervals and processes may differ."""
    found = _agent_differences(saved, agent) + _env_differences(saved, given)
    for name, label in (("offline", "the data less its validation share"), ("prefill", "prefill")):
        found += differences(saved["record"].get(name), given["record"].get(name), label)
    found += differences(_of_init(saved), _of_init(given), "init")
    found += differences(saved.get("devices"), given.get("devices"), "devices")
    # Workers keep their own episodes, so the state's are not those that replay ends with.
    found += differences("workers" in saved, "workers" in given, "having workers")
    _refuse(found + list(differences(saved["seed"], given["seed"], "seed")), folder)
    if changed := arguments.changes(saved["record"].get("arguments", {}), given["record"].get("arguments", {})):
        advice = "choose another folder, or if that changes nothing, delete record.arguments from its settings.json"
        _refuse([*changed, advice], folder)


def agent_from(saved: Table, folder: object, agent: Any, custom: dict[str, Any], *, to_act: bool = False) -> Any:
    """The agent that was trained. Only to act, it needs no optimiser, schedule or loss of the user's."""
    if agent is not None and custom:
        raise TypeError(f"pass either agent or {', '.join(custom)}.")
    ignored: list[str] = []
    if agent is None:
        if is_custom(saved["algorithm"]):
            raise ValueError(f"{folder} was trained with an agent of your own; pass it as agent=.")
        if (entry := agents.find(saved["algorithm"])) is None:
            unknown = names.unknown("algorithm", saved["algorithm"], agents.known_names())
            raise ValueError(f"{folder}: {unknown} If it is your own, register it, or pass it as agent=.")
        fields = settings_of(entry.cls)
        for name in custom:
            names.look_up("setting", name, fields)
        ignored = [name for name in fields if is_custom(saved.get(name)) and name not in custom]
        unneeded = (fields if entry.cls in BUILT_IN else STANDARD).keys() - _SHAPE_A_POLICY if to_act else ()
        if missing := [name for name in ignored if name not in unneeded]:
            needed = ", ".join(f"{name}=" for name in missing)
            raise ValueError(f"{folder} was trained with code of your own, which is not stored; pass {needed}.")
        plain = [name for name in fields if name in saved and name not in ignored and name not in custom]
        agent = entry.make(**{name: fields[name].read(name, saved[name]) for name in plain}, **custom)
    _refuse(_agent_differences({name: saved[name] for name in saved.keys() - ignored}, agent), folder)
    return as_trained(agent, saved)


def as_trained(agent: Any, saved: Table) -> Any:
    """The agent with the ways of the release that began this run."""
    return integer_scaling.as_trained(byte_scaling.as_trained(agent, saved), saved)


def _as_given(agent: Any) -> Any:
    return integer_scaling.as_given(byte_scaling.as_given(agent))


def env_from(saved: Table, folder: object, env: Env | None) -> Env:
    """The environment that was trained on."""
    advice = f"{folder} was trained on your own environment, or an id that imports a module; pass it as env="
    if env is None:
        if not can_make(saved):
            raise ValueError(f"{advice}, or use jaxrl.load_policy, which needs none.")
        env = make(saved)
        if found := _env_differences(saved, _of_env(env)):
            raise ValueError(f"{advice}, as {'; '.join(found)}.")
    registry.check(env)
    _refuse(_env_differences(saved, _of_env(env)), folder)
    return env


def can_make(saved: Table) -> bool:
    """Whether the table says all about the environment, and imports nothing."""
    return "task" in saved and is_plain([saved.get(name) for name in (*_ORIGIN, "wrappers")])


def is_plain(value: object) -> bool:
    """Whether it stands for no code, and has no colon, which may follow a module to import."""
    if isinstance(value, dict):
        return not is_custom(value) and all(map(is_plain, value.values()))
    return all(map(is_plain, value)) if isinstance(value, list) else ":" not in str(value)


def make(saved: Table) -> Env:
    options = {name: saved[name] for name in ("backend", "max_episode_steps", "num_envs")}
    return registry.make_with(saved["task"], saved["task_settings"], **options, **observing(saved))


def observing(saved: Table) -> Table:
    """The arguments of `make_with` that give any task the observations that the run's policy takes."""
    return {name: saved[name] for name in _OBSERVING if name in saved}


def spec_from(saved: Table) -> Spec:
    spaces = {name: read_space(saved["record"][name]) for name in ("observation_space", "action_space")}
    return Spec(**spaces, num_envs=1 if "offline" in saved["record"] else saved["num_envs"])


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES + _EXTRAS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _of_agent(agent: object) -> Table:
    if (name := agents.name_of(type(agent))) is None:
        return {"algorithm": {"custom": describe(agent)}}
    return {"algorithm": name} | {key: _written(agent, key, getattr(agent, key)) for key in settings_of(type(agent))}


def _written(agent: object, name: str, value: object) -> Any:
    """`written`, provided that it reads back as it was, which a setting of the user's own may not."""
    data, declared = written(name, value), settings_of(type(agent))[name]
    with contextlib.suppress(TypeError, ValueError):
        if type(agent) in BUILT_IN or declared.check(name, declared.read(name, data)) == value:
            return data
    return {"custom": describe(value)}


def _of_env(env: Env | Spec) -> Table:
    spaces = {"observation_space": write_space(env.observation_space), "action_space": write_space(env.action_space)}
    if isinstance(env, Spec):
        return {"num_envs": env.num_envs, "record": spaces | {"environment": None}}
    what = env._kind if isinstance(env, PythonEnv) else {"task": env.task, "max_episode_steps": env.max_episode_steps}
    found: Table = {"num_envs": env.num_envs, "record": spaces | {"environment": describe(what)}}
    if (origin := env._origin) is None:
        if isinstance(env, PythonEnv) and env._factories and (numbers := numbers_held(env._factories[0])):
            found["record"]["factory"] = numbers
        if isinstance(env, PythonEnv) and env._attributes:
            found["record"]["attributes"] = arguments.as_json(env._attributes)
        return found
    settings = {name: value if _is_json(value) else {"custom": value} for name, value in origin.settings.items()}
    made = {"task": origin.name, "backend": origin.backend, "max_episode_steps": origin.max_episode_steps}
    return made | {"task_settings": describe(settings), "processes": origin.processes} | origin.observing() | found


def _arguments(agent: object, env: Env | Spec) -> Table:
    if isinstance(env, PythonEnv):
        return arguments.record({"agent": agent, "environment": env._kind}, () if env._origin else env._factories)
    return arguments.record({"agent": agent, "environment": None if isinstance(env, Spec) else env.task}, ())


def _of_init(table: Table) -> Table | None:
    """A source is known by what it gave, wherever it is kept."""
    record = table["record"].get("init")
    return record and {name: record[name] for name in ("source", "checksum", "frozen", "replay_steps")}


def _agent_differences(saved: Table, agent: Any) -> list[str]:
    """The agent is compared in the form that the folder has, since it may have been registered then or now only."""
    agent, there = _as_given(agent), saved["algorithm"]
    if is_custom(there):
        there = {"custom": with_newer_fields(there["custom"], agent)}
        return list(differences(there, {"custom": describe(agent)}, "algorithm"))
    if not agents.is_named(type(agent), there):
        return list(differences(there, _of_agent(agent)["algorithm"], "algorithm"))

    found: list[str] = []
    for name, declared in settings_of(type(agent)).items():
        here = _written(agent, name, value := getattr(agent, name))
        # A setting that is newer than the run had its default there. So had a schedule's or a network's newer field.
        there = saved[name] if name in saved else _written(agent, name, agent.__dataclass_fields__[name].default)
        if is_custom(there):
            there = {"custom": with_newer_fields(there["custom"], value)}
        elif isinstance(there, str) and there != here:
            there = _written(agent, name, declared.read(name, there))
        found += differences(there, here, name)
    return found


def _env_differences(saved: Table, given: Table) -> list[str]:
    def only(table: Table, keys: tuple[str, ...]) -> Table:
        return {key: _with_defaults(table.get(key)) for key in keys}

    outer = ("num_envs", *(_ORIGIN + _OBSERVING if "task" in saved and "task" in given else ()))
    inner: tuple[str, ...] = ("environment", "observation_space", "action_space")
    inner += ("factory",) * ("factory" in saved["record"] and "factory" in given["record"])
    found = list(differences(only(saved, outer), only(given, outer)))
    return found or list(differences(only(saved["record"], inner), only(given["record"], inner)))


def _with_defaults(described: Any) -> Any:
    """A field of a built-in task that is newer than the run had its default there."""
    if not isinstance(described, dict):
        return described
    return _task_defaults().get(str(described.get("class")), {}) | {
        key: _with_defaults(part) for key, part in described.items()
    }


@functools.cache
def _task_defaults() -> dict[str, Table]:
    return {kind.__name__: describe(kind()) for kind in registry.TASK_CLASSES}


def _refuse(found: list[str], folder: object) -> None:
    if found:
        raise ValueError(f"{folder} holds a run with other settings: {'; '.join(found)}.")


def is_custom(value: Any) -> bool:
    return isinstance(value, dict) and "custom" in value


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or (isinstance(value, str | int | float) and describe(value) == value)

"""What is public, as facts that a program may rely on. To record new ones: python -m tests.api.surface

The API reference is made from the same walk, so it shows exactly what is promised.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import jax

import jaxrl
from jaxrl import cli
from jaxrl.agents import BUILT_IN
from jaxrl.agents.common import config_text
from jaxrl.agents.common.hyperparameters import STANDARD
from jaxrl.cli.parsing import Parser
from jaxrl.networks.cells import CELLS
from jaxrl.networks.torsos import ACTIVATIONS

SNAPSHOT = Path(__file__).with_name("surface.json")
_POLICY = ("spec", "init_memory", "act", "__call__")
_SPACES = ("spec", "num_envs", "observation_space", "action_space")
# The library makes these, and their other members are private.
OPAQUE = {
    "Comparison": ("agents", "tasks", "returns", "sweep", "scores", "table", "plot"),
    "JaxEnv": (*_SPACES, "task", "max_episode_steps", "reset", "step", "restart", "resized", "sample_task", "replace"),
    "Model": ("spec", "init_params", "init_ensemble", "run", "run_ensemble", "clone"),
    "NetworkPolicy": (
        *_POLICY,
        "model",
        "params",
        "obs_stats",
        "rule",
        "output",
        "observe",
        "decide",
        "has_memory",
        "at_random",
    ),
    "PythonEnv": _SPACES,
    "RewardModel": ("spec", "init", "__call__"),
    "RunState": ("learner", "steps", "progress", "diverged", "check"),
    "SkillPolicy": (*_POLICY, "with_skill"),
    "SweepResult": ("axes", "returns", "diverged", "iqm", "interval", "history", "member", "policy", "plot"),
    "TeamPolicy": (*_POLICY, "members"),
}
_OF_FLAX = ("name", "parent", "scope")


def modules(module=jaxrl):
    """Each public module, with its other public objects by name."""
    named = {name: getattr(module, name) for name in module.__all__}
    yield module.__name__, {name: value for name, value in named.items() if not inspect.ismodule(value)}
    for inner in filter(inspect.ismodule, named.values()):
        yield from modules(inner)


def members(cls):
    """The public names of a class and of its instances."""
    fields = list(getattr(cls, "__dataclass_fields__", ()))
    if cls.__name__ in OPAQUE:
        return [name for name in OPAQUE[cls.__name__] if hasattr(cls, name) or name in fields]
    found = list(fields)
    for base in (base for base in cls.__mro__ if base.__module__.startswith("jaxrl")):
        found += [*inspect.get_annotations(base), *vars(base)]
    special = ("__call__", "__getitem__", "__iter__", "__len__")
    hidden = [*_OF_FLAX, *(name for name in STANDARD if name not in fields and issubclass(cls, jaxrl.agents.BaseAgent))]
    return [name for name in dict.fromkeys(found) if (name[0] != "_" or name in special) and name not in hidden]


def is_alias(name, value):
    """Whether it is a name for annotations only."""
    return getattr(jaxrl.types, name, None) is value is not jaxrl.data.Steps or name == "ExtraLoss"


def is_made_by_users(cls):
    """Whether its constructor is public."""
    return cls.__name__ not in OPAQUE and not getattr(cls, "_is_protocol", False) and inspect.isfunction(cls.__init__)


def facts():
    """For each public thing, statements of which none may ever be dropped."""
    found = {}
    for module, objects in modules():
        for name, value in objects.items():
            if module == "jaxrl" and (home := home_of(name)):
                found[f"jaxrl.{name}"] = [f"is {home}"]
            elif is_alias(name, value):
                found[f"{module}.{name}"] = ["is a type"]
            else:
                found[f"{module}.{name}"] = _of_class(value) if inspect.isclass(value) else _of_function(value)
    for task in jaxrl.envs.tasks():
        env = jaxrl.make(task)
        found[f"task {task}"] = [*_shown("task", env.task), f"max_episode_steps={env.max_episode_steps}"]
    found["backends"] = list(jaxrl.envs.registry.BACKENDS)
    found["words"] = [*config_text._RECORDS, *config_text._OPTIMIZERS, *config_text._WORDS, *ACTIVATIONS, *CELLS]
    project = tomllib.loads((SNAPSHOT.parents[2] / "pyproject.toml").read_text())["project"]
    found["extras"] = [name for name in project["optional-dependencies"] if name not in ("docs", "lint", "test")]
    return found | dict(_of_commands())


def home_of(name):
    """The longer name of a top-level object, if it has one."""
    inner = (module for module, objects in modules() if module != "jaxrl" and objects.get(name) is getattr(jaxrl, name))
    return next((f"{module}.{name}" for module in inner), None)


def _of_class(cls):
    stated = [f"subclass of {base.__name__}" for base in cls.__bases__ if issubclass(cls, BaseException)]
    if getattr(cls, "_is_protocol", False):  # A new member would be a new demand on the user's own class.
        stated.append(f"demands {', '.join(members(cls))}")
    if is_made_by_users(cls):
        stated += _of_function(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for name in members(cls):
        if name in fields:
            stated.append(f".{name}" + " (static)" * bool(fields[name].metadata.get("static")))
        elif inspect.isroutine(value := getattr(cls, name, None)):
            stated += [f".{name} {fact}" for fact in _of_function(value, skip=inspect.isfunction(value))]
        else:
            stated.append(f".{name}")
    return stated


def _of_function(function, skip=0):
    """What every call must give is one fact. Each place and each default is its own, so that more can be added."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    if inspect.isclass(function):
        parameters = [p for p in parameters if p.name not in _OF_FLAX and not p.name.startswith("_")]
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    stated = [f"needs ({', '.join(needed)})"]
    for place, p in enumerate(parameters):
        if p.kind != p.KEYWORD_ONLY:
            stated.append("**" if p.kind == p.VAR_KEYWORD else f"{place}: {p.name}, {p.kind.description}")
        if p.default is not p.empty:
            stated += _shown(p.name, p.default)
    return stated


def _shown(name, value):
    if isinstance(value, jaxrl.Record):
        fields = (fact for field, part in vars(value).items() for fact in _shown(f"{name}.{field}", part))
        return [f"{name}={type(value).__name__}", *fields]
    return [f"{name}={'MISSING' if value is dataclasses.MISSING else getattr(value, '__name__', repr(value))}"]


def _of_commands():
    """The arguments of each command, with the defaults that its help gives."""
    jax.devices()  # Or `sweep` would choose their number for this process.
    for command in cli._COMMANDS:
        module = importlib.import_module(f"jaxrl.cli.{command.replace('-', '_')}_command")
        common = _arguments(module, [])
        yield f"jaxrl {command}", common
        for algorithm in (cls.__name__.lower() for cls in BUILT_IN) if "algorithm" in " ".join(common) else ():
            yield f"jaxrl {command} {algorithm}", [x for x in _arguments(module, [algorithm]) if x not in common]


def _arguments(module, words):
    parsers = []

    def stop(parser, arguments):
        parsers.append(parser)
        raise StopIteration

    with mock.patch.object(Parser, "parse", stop), contextlib.suppress(StopIteration):
        module.main(words)
    actions = parsers[0]._actions
    stated = [f"({', '.join(each.dest + (each.nargs or '') for each in actions if not each.option_strings)})"]
    for action in (each for each in actions if each.option_strings):
        told = re.search(r"\[([^\[]*)\]$", action.help or "")
        default = told[1] if told and action.default in (None, argparse.SUPPRESS) else action.default
        value = {0: "", "+": " X..."}.get(action.nargs, " X")
        stated.append("/".join(action.option_strings) + value + f" [{default}]" * (default != argparse.SUPPRESS))
    return stated


def missing(facts, from_facts):
    """Those of the first that the second lack."""
    return [f"{name}: {fact}" for name, each in facts.items() for fact in each if fact not in from_facts.get(name, ())]


def main():
    recorded, now = json.loads(SNAPSHOT.read_text()) if SNAPSHOT.exists() else {}, facts()
    if broken := missing(recorded, now):
        raise SystemExit("These were released, so they must stay:\n" + "\n".join(broken))
    SNAPSHOT.write_text(json.dumps(now, indent=0) + "\n")


if __name__ == "__main__":
    main()

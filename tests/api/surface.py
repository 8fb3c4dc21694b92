"""What is public. The API reference is made from this walk. To list the names again: python -m tests.api.surface"""

import inspect
from pathlib import Path

import jaxrl
from jaxrl.agents.settings.standard import STANDARD

NAMES = Path(__file__).with_name("public_names.txt")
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
    "TuneResult": ("agent", "outcome", "gain", "trials"),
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


def names():
    return sorted(f"{module}.{name}" for module, objects in modules() for name in objects)


def home_of(name):
    """The longer name of a top-level object, if it has one."""
    inner = (module for module, objects in modules() if module != "jaxrl" and objects.get(name) is getattr(jaxrl, name))
    return next((f"{module}.{name}" for module in inner), None)


if __name__ == "__main__":
    NAMES.write_text("\n".join(names()) + "\n")

"""Functional reinforcement learning in JAX.

Names load on first use, so importing jaxrl is quick, changes no JAX setting and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING

from jaxrl.system import clock as _clock  # noqa: F401

if TYPE_CHECKING:
    from jaxrl import (
        agents,
        arrays,
        data,
        distributions,
        envs,
        exploration,
        losses,
        networks,
        normalize,
        parallel,
        presets,
        replay,
        returns,
        rewards,
        schedules,
        spaces,
        stats,
        targets,
        training,
        transforms,
        types,
    )
    from jaxrl.agents import (
        APPO,
        BC,
        C51,
        DADS,
        DDPG,
        DQN,
        IPPO,
        IQL,
        IQN,
        MADDPG,
        MAML,
        MAPPO,
        MARWIL,
        PPO,
        PQN,
        QRDQN,
        REDQ,
        SAC,
        TD3,
        TD3BC,
        TQC,
        CrossQ,
        DroQ,
        MemoryDDPG,
        Rainbow,
    )
    from jaxrl.core.record import Record, static
    from jaxrl.core.rollout import Rollout
    from jaxrl.envs import make
    from jaxrl.spaces import Spec
    from jaxrl.system.cpu import configure_cpu
    from jaxrl.training import (
        Init,
        StopTraining,
        TrainingError,
        adapt,
        evaluate,
        export,
        last_interrupted,
        load,
        load_policy,
        plot,
        plot_skills,
        record_video,
        run,
        start,
        sweep,
        train,
        train_offline,
        tune,
    )
    from jaxrl.training.experiments.compare import compare

__version__ = "0.2.0"

__all__ = [
    "APPO",
    "BC",
    "C51",
    "DADS",
    "DDPG",
    "DQN",
    "IPPO",
    "IQL",
    "IQN",
    "MADDPG",
    "MAML",
    "MAPPO",
    "MARWIL",
    "PPO",
    "PQN",
    "QRDQN",
    "REDQ",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "CrossQ",
    "DroQ",
    "Init",
    "MemoryDDPG",
    "Rainbow",
    "Record",
    "Rollout",
    "Spec",
    "StopTraining",
    "TrainingError",
    "adapt",
    "agents",
    "arrays",
    "compare",
    "configure_cpu",
    "data",
    "distributions",
    "envs",
    "evaluate",
    "exploration",
    "export",
    "last_interrupted",
    "load",
    "load_policy",
    "losses",
    "make",
    "networks",
    "normalize",
    "parallel",
    "plot",
    "plot_skills",
    "presets",
    "record_video",
    "replay",
    "returns",
    "rewards",
    "run",
    "schedules",
    "spaces",
    "start",
    "static",
    "stats",
    "sweep",
    "targets",
    "train",
    "train_offline",
    "training",
    "transforms",
    "tune",
    "types",
]

# Where each name lives. The names that are not here are modules.
_HOMES = {
    "agents": (
        *("APPO", "BC", "C51", "CrossQ", "DADS", "DDPG", "DQN", "DroQ", "IPPO", "IQL", "IQN", "MADDPG", "MAML"),
        *("MAPPO", "MARWIL", "MemoryDDPG", "PPO", "PQN", "QRDQN", "REDQ", "Rainbow", "SAC", "TD3", "TD3BC", "TQC"),
    ),
    "training.experiments.compare": ("compare",),
    "system.cpu": ("configure_cpu",),
    "core.record": ("Record", "static"),
    "core.rollout": ("Rollout",),
    "spaces": ("Spec",),
    "envs": ("make",),
    "training": (
        "Init",
        "StopTraining",
        "TrainingError",
        "evaluate",
        "export",
        "last_interrupted",
        "load",
        "load_policy",
        "plot",
        "plot_skills",
        "adapt",
        "record_video",
        "train_offline",
        "run",
        "start",
        "sweep",
        "train",
        "tune",
    ),
}


def _load(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxrl.{home}"), name)
    return importlib.import_module(f"jaxrl.{name}")


if not TYPE_CHECKING:  # Or a type checker would pass any misspelt name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

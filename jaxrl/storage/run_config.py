"""All that a run's folder says of its run. As a flat table it is settings.json, which is also a config file.

What a config file has no use for is under "record".
"""

import contextlib
import dataclasses
import functools
import platform
from importlib import metadata
from typing import Self

from jaxrl.envs.registry import Env
from jaxrl.interfaces.run_options import OPTIONS
from jaxrl.spaces import Spec
from jaxrl.storage.agent_config import AgentConfig
from jaxrl.storage.env_config import RECIPE_KEYS, EnvConfig
from jaxrl.storage.fingerprint import Fingerprint, Table

STORED_OPTIONS = tuple(name for name, declared in OPTIONS.items() if declared.is_stored)
_PACKAGES = (
    *("jaxrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "gymnasium", "ale-py", "box2d", "brax"),
    *("craftax", "envpool", "gymnasium-robotics", "gymnax", "highway-env", "jumanji", "minatar", "minigrid", "mujoco"),
    *("pgx", "playground"),
)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Where a run's scores come from."""

    env: EnvConfig
    code: Fingerprint

    @classmethod
    def of(cls, env: Env) -> Self:
        """The number of instances changes no score."""
        return cls(env=dataclasses.replace(EnvConfig.of(env), num_envs=1), code=Fingerprint.of(env))

    @classmethod
    def from_table(cls, table: Table) -> Self:
        return cls(env=EnvConfig.from_table(table), code=Fingerprint.from_record(table["record"]))

    def table(self) -> Table:
        table = self.env.table()
        return table | {"record": table["record"] | self.code.record()}

    def changes(self, given: Self) -> list[str]:
        return [f"in eval_env, {text}" for text in self.env.differences(given.env) or self.code.changes(given.code)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run's settings, in today's format whatever wrote them.

    Attributes:
        options: Those of `RunOptions` that are stored, as JSON.
        horizon: The step at which schedules reach their end.
        stretched_at: The step at which an extension last moved that.
        evaluation: `None` if there has been none, or if it was not recorded.
        offline: The fingerprint of an offline run's data, and `prefill` that of the episodes which began its replay.
        init: What the run took from its `init=`.
        diverged: The quantity that became NaN, and the step.
    """

    agent: AgentConfig
    env: EnvConfig
    options: Table
    code: Fingerprint
    horizon: int
    stretched_at: int | None = None
    evaluation: EvaluationConfig | None = None
    offline: Table | None = None
    prefill: Table | None = None
    init: Table | None = None
    diverged: tuple[str, int] | None = None
    versions: dict[str, str] = dataclasses.field(default_factory=lambda: dict(_versions()))

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """From one that is of today's format, and that `schema.check` has passed."""
        record, others = table["record"], {"algorithm", "num_envs", "record", *RECIPE_KEYS, *STORED_OPTIONS}
        return cls(
            agent=AgentConfig(
                algorithm=table["algorithm"], settings={k: v for k, v in table.items() if k not in others}
            ),
            env=EnvConfig.from_table(table),
            options={name: table[name] for name in STORED_OPTIONS},
            code=Fingerprint.from_record(record),
            horizon=record["horizon"],
            stretched_at=record.get("stretched_at"),
            evaluation=EvaluationConfig.from_table(record["evaluation"]) if "evaluation" in record else None,
            offline=record.get("offline"),
            prefill=record.get("prefill"),
            init=record.get("init"),
            diverged=tuple(record["diverged"]) if "diverged" in record else None,
            versions=record["versions"],
        )

    def table(self) -> Table:
        of_env = self.env.table()
        record = {"horizon": self.horizon, "versions": self.versions} | of_env.pop("record") | self.code.record()
        optional = {
            "stretched_at": self.stretched_at,
            "evaluation": self.evaluation and self.evaluation.table(),
            "offline": self.offline,
            "prefill": self.prefill,
            "init": self.init,
            "diverged": self.diverged and list(self.diverged),
        }
        record |= {name: value for name, value in optional.items() if value is not None}
        return self.agent.table() | of_env | self.options | {"record": record}

    def without_state(
        self, before: tuple[Fingerprint, EvaluationConfig | None], after: tuple[Fingerprint, EvaluationConfig | None]
    ) -> Self:
        """Less the values that changed during a run, given the code of training and evaluation on either side of it."""
        evaluation = self.evaluation
        if evaluation and before[1] and after[1]:
            kept = evaluation.code.without_state(before[1].code, after[1].code)
            evaluation = dataclasses.replace(evaluation, code=kept)
        return dataclasses.replace(self, code=self.code.without_state(before[0], after[0]), evaluation=evaluation)

    @property
    def seed(self) -> int:
        return int(self.options["seed"])

    @property
    def steps(self) -> int:
        return int(self.options["steps"])

    @property
    def task(self) -> str | None:
        """The name that was given to `make`."""
        return self.env.recipe.task if self.env.recipe else None

    @property
    def spec(self) -> Spec:
        """The one that the agent was given."""
        return self.env.spec if self.offline is None else self.env.spec.resized(1)

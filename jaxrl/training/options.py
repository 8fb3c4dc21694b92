"""How long a run is, and what happens between its chunks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.agents.common.capabilities import capabilities
from jaxrl.core import checks, spaces
from jaxrl.core import precision as precisions
from jaxrl.data.conforming import fingerprint
from jaxrl.data.episodes import as_dataset
from jaxrl.envs import info, registry
from jaxrl.envs.host.env import PythonEnv, shares_instances
from jaxrl.loop import data_parallel, goals, online, state_shapes
from jaxrl.loop.state import RunState
from jaxrl.loop.transfer import Transfer
from jaxrl.storage import run_config
from jaxrl.training import curriculum as curricula
from jaxrl.training.warm_start.preparing import WarmStart

_OPTIONS = ("steps", "log_every", "eval_every", "eval_episodes", "checkpoint_every")
_MOST_STEPS_UNCHECKED = 5000  # With `stop_return`, which is compared at each row.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments that `train`, `train_offline` and `sweep` share, checked."""

    env: Any
    eval_env: Any
    steps: int
    log_every: int | None
    eval_every: int | None
    eval_episodes: int
    checkpoint_every: int | None
    prefill: Any = None
    init: WarmStart | None = None
    mesh: Any = None
    workers: int = 0
    max_policy_lag: int = 0
    info_keys: Sequence[str] = ()
    stop_return: float | None = None
    max_seconds: float | None = None
    curriculum: curricula.Curriculum | None = None
    precision: precisions.Precision | None = None
    agent: object  # What the rest is checked against. Each member of a sweep has its own.
    has_folder: bool

    measures_rows = False  # Whether `measurer` needs the learner.

    def __post_init__(self) -> None:
        agent = self.agent
        if self.checkpoint_every is not None and not self.has_folder:
            raise ValueError("checkpoint_every needs out, a folder for the checkpoints.")
        for name, value in self.options().items():
            if value is not None or not name.endswith("_every"):
                check = checks.size if name == "eval_episodes" else checks.count
                object.__setattr__(self, name, check(name, value))
        if self.stop_return is not None:
            checks.number("stop_return", self.stop_return)
        if self.max_seconds is not None:
            checks.number("max_seconds", self.max_seconds, low=0.0, above=True)
        if self.precision is not None:
            precisions.check("precision", self.precision)
        object.__setattr__(self, "info_keys", info.checked_keys("info_keys", self.info_keys))
        if self.env is None:
            return
        object.__setattr__(self, "env", info.reporting(self.env, self.info_keys))
        self._check_scale(agent)
        if self.eval_env is None:
            object.__setattr__(self, "eval_env", self.env)
        registry.check(self.eval_env)
        for name in ("observation_space", "action_space"):
            unseen = capabilities(agent).critic_only if name == "observation_space" else ()
            ours, theirs = (spaces.without(getattr(env, name), unseen) for env in (self.env, self.eval_env))
            if not spaces.are_alike(ours, theirs):
                raise ValueError(f"eval_env's {name} is {theirs}, but env's is {ours}.")
        if self.eval_every is not None and shares_instances(self.env, self.eval_env):
            raise ValueError("evaluating would disturb the instances that train; pass an eval_env with its own.")

    def _check_scale(self, agent: Any) -> None:
        for name in ("workers", "max_policy_lag"):
            object.__setattr__(self, name, checks.count(name, getattr(self, name), minimum=0))
        if self.mesh is not None:
            data_parallel.share_of(agent, self.env.spec, self.mesh.size)
        if self.has_several_hosts and (self.workers or isinstance(self.env, PythonEnv)):
            raise ValueError("a run over several processes needs a JAX environment, and no workers.")
        if self.workers and capabilities(agent).meta:
            raise ValueError(f"{type(agent).__name__} collects for itself, so it takes no workers; use devices.")
        if self.workers and self.env.num_envs % self.workers:
            raise ValueError(f"the {self.workers} workers must divide num_envs, {self.env.num_envs}.")
        if self.workers and shares_instances(self.env, self.env):
            raise ValueError("workers make their own instances; give from_gymnasium a factory, not instances.")
        if self.max_policy_lag and not (self.workers and capabilities(agent).allows_policy_lag):
            raise ValueError("max_policy_lag needs workers, and APPO or an off-policy agent.")
        if self.curriculum is not None:
            curricula.check(self.curriculum)
            goals.check_curriculum(agent, self.env)
            if self.workers or self.has_several_hosts:
                raise ValueError("a curriculum works neither with workers nor with jax.distributed.")

    @property
    def has_several_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def transfer(self) -> Transfer | None:
        return self.init.transfer if self.init else None

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def saved_options(self) -> dict[str, Any]:
        further: dict[str, object] = {
            "info_keys": list(self.info_keys),
            "curriculum": curricula.written(self.curriculum),
        }
        further |= {"precision": self.precision}
        return self.options() | {name: value for name, value in further.items() if value}

    def stride(self, agent: Any) -> int:
        """The steps in an iteration."""
        return online.stride(agent, self.env)

    def shapes(self, agent: Any) -> RunState:
        shapes = self._unmarked_shapes(agent)
        return self.init.transfer.marked(shapes) if self.init else shapes

    def _unmarked_shapes(self, agent: Any) -> RunState:
        return (
            data_parallel.shapes(agent, self.env, self.mesh.size) if self.mesh else state_shapes.state(agent, self.env)
        )

    def table(self, agent: Any, seed: int) -> dict[str, Any]:
        """The settings that a folder keeps."""
        scale = {"devices": self.mesh.size} if self.mesh else {}
        scale |= {"workers": self.workers, "max_policy_lag": self.max_policy_lag} if self.workers else {}
        table = run_config.table(agent, self.env, seed=seed, **self.saved_options(), **scale)
        if self.prefill is not None:
            table["record"]["prefill"] = fingerprint(as_dataset("prefill", self.prefill))
        return table

    def measurer(self, agent: Any) -> Callable[[Any, float], dict[str, float]]:
        """From a function that gives the learner, and the progress, to further columns of a row."""
        return lambda learner, progress: {}

    def next_row(self, last_row: int) -> int:
        """The step at which a row is due. Each evaluation makes one too."""
        default = max(self.steps // 100, 1)
        if self.stop_return is not None and self.eval_every is None:
            default = min(default, _MOST_STEPS_UNCHECKED)
        return min(self._next(last_row, self.log_every or default), self.next_evaluation(last_row))

    def next_evaluation(self, last_row: int) -> int:
        return self._next(last_row, self.eval_every)

    def next_checkpoint(self, step: int) -> int:
        return self._next(step, self.checkpoint_every)

    def _next(self, step: int, interval: int | None) -> int:
        return self.steps if interval is None else min((step // interval + 1) * interval, self.steps)

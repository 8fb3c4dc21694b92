"""`train_offline`."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.accel.precision import Precision
from jaxrl.arrays import strongly_typed
from jaxrl.core import modes, validate
from jaxrl.core.steps import Steps
from jaxrl.core.types import PyTree
from jaxrl.data.conforming import conform, fingerprint, spec_of
from jaxrl.data.episodes import Dataset, Episode, as_dataset
from jaxrl.envs import registry
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.envs.registry import Env
from jaxrl.evaluation.offline import OfflineEvaluator, check_memoryless
from jaxrl.interfaces import contract
from jaxrl.interfaces.protocols import HasPolicy, HasReplay, OfflineT, Policy
from jaxrl.interfaces.run_options import options_in
from jaxrl.loop import offline, state_shapes
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec
from jaxrl.storage.fingerprint import Fingerprint
from jaxrl.storage.history import HistoryRow
from jaxrl.storage.run_config import EvaluationConfig, RunConfig
from jaxrl.training.drivers.base import Driver
from jaxrl.training.drivers.compiled import Compiled
from jaxrl.training.drivers.jit_options import jit_donated
from jaxrl.training.loggers import Logger
from jaxrl.training.online import finish
from jaxrl.training.plan import Plan
from jaxrl.training.results import Report, Result
from jaxrl.training.session import Evaluator, Run
from jaxrl.training.warm_start.options import Init, InitSource
from jaxrl.training.warm_start.preparing import prepare_init


@modes.on_host()
def train_offline(
    agent: OfflineT,
    data: Sequence[Episode],
    *,
    steps: int,
    validation: float | Sequence[Episode] | None = 0.1,
    env: Env | None = None,
    seed: int = 0,
    init: Init | InitSource | None = None,
    precision: Precision | None = None,
    out: str | os.PathLike[str] | None = None,
    accept_changes: bool = False,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    checkpoint_every: int | None = None,
    info_keys: Sequence[str] = (),
    stop_return: float | None = None,
    max_seconds: float | None = None,
    callbacks: Sequence[Callable[[Report], object]] = (),
    loggers: Sequence[Logger] = (),
) -> Result[OfflineT]:
    """Train `BC`, `MARWIL` or an off-policy agent on recorded episodes. The other arguments are those of `train`.

    An off-policy agent's `buffer_size`, `warmup_steps` and `rollout_length` are set to suit the data.

    Args:
        steps: Gradient steps. So are the intervals, and the history's `step`.
        validation: The share of the episodes to hold out, rounded down; or other episodes; or `None`. Each row of the
            history then has the agent's losses on them, as `validation_...`.
        env: For `eval_every`, and for the spaces. Nothing is learned from it.
        eval_every: Without `env`, each evaluation is that of `evaluate_offline` on the training episodes, with the
            agent's `gamma`, or else 0.99. It gives the columns `eval_value`, `eval_value_low`, `eval_value_high`,
            `eval_behavior_value` and `eval_unsupported`, and the best policy is that with the highest value.
    """
    options = options_in(locals())
    contract.check_offline(agent)
    data, held = _split(as_dataset("data", data), validation, validate.seed("seed", seed))
    if isinstance(agent, HasReplay) and not all(part.has_rewards for part in (data, held) if part):
        raise ValueError(f"{type(agent).__name__} needs rewards, and these episodes have none; use BC.")
    if env is not None:
        registry.check(env)
    if eval_every is None and stop_return is not None:
        raise ValueError("offline, stop_return needs eval_every, since only evaluations have returns.")
    if env is None and stop_return is not None:
        raise ValueError("stop_return needs env, since only evaluations in an environment have returns.")
    spec = (spec_of(Dataset([*data, *(held or ())], spec=data.spec)) if env is None else env.spec).resized(1)
    if isinstance(init, Init) and init.replay:
        raise ValueError("offline, replay holds the data, so init cannot bring its own.")
    agent, options["init"] = prepare_init(init, offline.fit_to_data(agent, data, spec), spec, out)
    plan = OfflinePlan(**options, env=env, agent=agent, spec=spec, data=data, held=held)
    evaluator = _offline_evaluator(agent, plan) if env is None and eval_every is not None else None
    run = Run(agent, plan, seed=plan.seed, out=out, loggers=loggers, evaluator=evaluator)
    result = finish(run, _open_driver, progress)
    if result.best_policy is None and not np.isnan(result.history.get("eval_unsupported", np.nan)).all():
        warnings.warn("no policy stayed close enough to the data to be valued, so there is no best one.", stacklevel=3)
    return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflinePlan(Plan):
    spec: Spec
    data: Dataset
    held: Dataset | None

    measures_rows = True

    def stride(self, agent: Any) -> int:
        return offline.stride(agent)

    def _unmarked_shapes(self, agent: HasPolicy) -> RunState:
        return state_shapes.state(agent, self.spec)

    @property
    def env_or_spec(self) -> Env | Spec:
        return self.env or self.spec

    def config(self, agent: object, seed: int) -> RunConfig:
        return dataclasses.replace(super().config(agent, seed), offline=fingerprint(self.data))

    def code(self) -> tuple[Fingerprint, EvaluationConfig | None]:
        return super().code() if self.env is not None else (Fingerprint.of(None, agent=self.agent), None)

    def measurer(self, agent: Any) -> Callable[[Callable[[], PyTree], float], dict[str, float]]:
        if self.held is None:
            return super().measurer(agent)
        agent, source = offline.held_out(agent, self.spec, self.held, self.conform(self.held))
        validation_losses = functools.partial(offline.validate, strongly_typed(agent), source=source)
        return lambda learner, progress: jax.tree.map(float, validation_losses(learner(), progress=progress))

    def conform(self, data: Dataset) -> Steps:
        return conform(data.flatten().replace(info=None), self.spec)


def _offline_evaluator(agent: HasPolicy, plan: OfflinePlan) -> Evaluator:
    check_memoryless(state_shapes.policy(agent, plan.spec))
    logs = OfflineEvaluator(plan.data, plan.spec, gamma=getattr(agent, "gamma", 0.99), seed=plan.seed)
    columns = ("eval_value", "eval_value_low", "eval_value_high", "eval_behavior_value", "eval_unsupported")

    def evaluate(policy: Policy) -> HistoryRow:
        found = logs.evaluate(policy)
        return dict(zip(columns, (found.value, *found.interval, found.behavior_value, found.unsupported), strict=True))

    return Evaluator(columns=columns, evaluate=evaluate)


@contextlib.contextmanager
def _open_driver(runs: Sequence[Run], cohort: dict[int, Run]) -> Iterator[Driver]:
    (run,) = runs
    plan: Any = run.plan
    agent, steps = strongly_typed(run.agent), plan.conform(plan.data)
    table = offline.table(agent, steps)
    state, run.state = (
        run.state or offline.start(key_from(run.seed), agent, plan.spec, steps, float(plan.steps), plan.transfer),
        None,
    )
    del steps
    yield Compiled(state, functools.partial(jit_donated(offline.advance, "rows"), agent), table)


def _split(data: Dataset, validation: float | Sequence[Episode] | None, seed: int) -> tuple[Dataset, Dataset | None]:
    if validation is not None and not isinstance(validation, int | float):
        return data, as_dataset("validation", validation)
    if validate.number("validation", validation or 0, low=0.0, high=1.0) == 1:
        raise ValueError("validation must be below 1, or nothing is left to train on.")
    held = int((validation or 0) * len(data) + 1e-9)
    return data.split(held / len(data), seed=seed) if held else (data, None)

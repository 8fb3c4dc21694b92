"""`train_offline`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxrl.accel.precision import Precision
from jaxrl.arrays import strongly_typed
from jaxrl.core import modes, validate
from jaxrl.core.steps import Steps
from jaxrl.data.conforming import conform, fingerprint, spec_of
from jaxrl.data.episodes import Dataset, Episode, as_dataset
from jaxrl.envs import registry
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.envs.registry import Env
from jaxrl.interfaces import contract
from jaxrl.interfaces.protocols import HasPolicy, HasReplay, OfflineT
from jaxrl.interfaces.run_options import options_in
from jaxrl.loop import offline, state_shapes
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec
from jaxrl.storage.run_config import RunConfig
from jaxrl.training.drivers.base import Driver
from jaxrl.training.drivers.compiled import Compiled
from jaxrl.training.drivers.jit_options import jit_donated
from jaxrl.training.loggers import Logger
from jaxrl.training.online import finish
from jaxrl.training.plan import Plan
from jaxrl.training.results import Report, Result
from jaxrl.training.session import Run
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
    """
    options = options_in(locals())
    contract.check_offline(agent)
    data, held = _split(as_dataset("data", data), validation, validate.seed("seed", seed))
    if isinstance(agent, HasReplay) and not all(part.has_rewards for part in (data, held) if part):
        raise ValueError(f"{type(agent).__name__} needs rewards, and these episodes have none; use BC.")
    if env is not None:
        registry.check(env)
    elif eval_every is not None:
        raise ValueError("eval_every needs env, an environment to evaluate in.")
    if eval_every is None and stop_return is not None:
        raise ValueError("offline, stop_return needs eval_every, since only evaluations have returns.")
    spec = (spec_of(Dataset([*data, *(held or ())], spec=data.spec)) if env is None else env.spec).resized(1)
    if isinstance(init, Init) and init.replay:
        raise ValueError("offline, replay holds the data, so init cannot bring its own.")
    agent, options["init"] = prepare_init(init, offline.fit_to_data(agent, data, spec), spec, out)
    plan = OfflinePlan(**options, env=env, agent=agent, spec=spec, data=data, held=held)
    return finish(Run(agent, plan, seed=plan.seed, out=out, loggers=loggers), _open_driver, progress)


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

    def measurer(self, agent: Any) -> Callable[[Any, float], dict[str, float]]:
        if self.held is None:
            return super().measurer(agent)
        agent, source = offline.held_out(agent, self.spec, self.held, self.conform(self.held))
        validation_losses = functools.partial(offline.validate, strongly_typed(agent), source=source)
        return lambda learner, progress: jax.tree.map(float, validation_losses(learner(), progress=progress))

    def conform(self, data: Dataset) -> Steps:
        return conform(data.flatten().replace(info=None), self.spec)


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

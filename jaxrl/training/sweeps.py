"""`sweep`."""

import contextlib
import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl.core import modes
from jaxrl.core.arrays import strongly_typed
from jaxrl.core.precision import Precision
from jaxrl.core.protocols import AnyAgent
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.registry import Env
from jaxrl.loop import online, state_shapes
from jaxrl.loop.divergence import TrainingError
from jaxrl.storage import sweep_folder
from jaxrl.storage.fingerprint import describe
from jaxrl.training import interruption, signals, sweep_axes
from jaxrl.training.comparison_results import Comparison
from jaxrl.training.drivers import batched, host
from jaxrl.training.loggers import Logger
from jaxrl.training.options import Plan
from jaxrl.training.progress import progress_bar
from jaxrl.training.runner import run_to_end
from jaxrl.training.session import Run
from jaxrl.training.signals import Signals
from jaxrl.training.sweep_axes import EnvSource, Settings
from jaxrl.training.sweep_results import SweepResult

MemberLoggers: TypeAlias = Callable[[str], Sequence[Logger]]


@modes.on_host()
def sweep(
    agent: AnyAgent,
    env: EnvSource,
    *,
    steps: int,
    seeds: int | Sequence[int] = 8,
    grid: Mapping[str, Iterable[Any]] | None = None,
    points: Sequence[Settings] | None = None,
    precision: Precision | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Env | None = None,
    checkpoint_every: int | None = None,
    loggers: MemberLoggers | None = None,
) -> SweepResult:
    """Train every seed with every combination of settings, and evaluate each final policy.

    Members that differ only in seeds and the agent's leaves are one compiled program, spread over JAX's devices. Static
    settings and the task's take turns, and so do all members on a Python environment. A member that diverges is
    flagged, and the rest go on.

    Args:
        env: An environment, or a function that makes one from the task's settings, as keyword arguments.
        seeds: The seeds, or how many to count from 0.
        grid: For some settings, the values to try. The task's are named as in "task.gravity".
        points: Chosen combinations of settings, such as those of a random search. Each is crossed with `grid`.
        loggers: From a member's name, such as "gamma=0.9,seed=0", to a list of loggers of its own.
        out: A folder that gets a run's folder for each member. If it holds this sweep already, that resumes. The
            other arguments are those of `train`.
    """
    prepared = Sweep(
        agent,
        env,
        steps=steps,
        seeds=seeds,
        grid=grid,
        points=points,
        precision=precision,
        out=out,
        loggers=loggers,
        log_every=log_every,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        eval_env=eval_env,
        checkpoint_every=checkpoint_every,
    )
    finish_sweeps([prepared], f"{type(agent).__name__} x {len(prepared.runs)}", progress, prepared.result)
    return prepared.result()


class Sweep:
    """A sweep's runs, checked but not begun. `options` are the rest of a `Plan`'s."""

    def __init__(
        self,
        agent: AnyAgent,
        env: EnvSource,
        *,
        steps: int,
        seeds: int | Sequence[int],
        out: str | os.PathLike[str] | None,
        loggers: MemberLoggers | None,
        eval_every: int | None,
        grid: Mapping[str, Iterable[object]] | None = None,
        points: Sequence[Settings] | None = None,
        eval_env: Env | None = None,
        **options: Any,
    ) -> None:
        check_loggers(loggers)
        if isinstance(env, Env):
            online.checked_steps(agent, env, steps)
        self.axes = sweep_axes.axes_of(agent, grid or {}, points, seeds)
        self.folder = None if out is None else Path(os.path.expanduser(out))
        self._place = self.folder and self.folder.absolute()  # An environment may change the working directory.
        paths = sweep_folder.members(self.folder or Path(), sweep_folder.written_axes(self.axes))
        options |= {"eval_env": eval_env, "eval_every": steps if eval_every is None else eval_every}

        plans: dict[str, Plan] = {}
        programs: dict[object, list[Run]] = defaultdict(list)
        self.runs: list[Run] = []
        for (of_agent, of_task, seed), path in zip(sweep_axes.members(self.axes), paths, strict=True):
            if (task := json.dumps(describe(of_task), sort_keys=True)) not in plans:
                own = sweep_axes.env_with(env, of_task)
                steps = online.checked_steps(agent, own, steps)
                plans[task] = Plan(env=own, steps=steps, **options, agent=agent, has_folder=out is not None)
            # Members of one program pause together, and only if the first has a logger.
            own_loggers = (loggers(path.name) or [_Silent()]) if loggers else ()
            member = sweep_axes.agent_with(agent, of_agent)
            run = Run(member, plans[task], seed=seed, out=self.folder and path, loggers=own_loggers, is_member=True)
            self.runs.append(run)
            programs[task, _program(run.agent)].append(run)
        self._groups = list(programs.values())
        for first, *_ in self._groups:
            state_shapes.state(first.agent, first.plan.env)  # Settings that cannot work should not be found hours in.

    def finish(self, held: Signals, show: Callable[[], None]) -> None:
        axes = sweep_folder.written_axes(self.axes)
        with sweep_folder.owned(self._place, axes) if self._place else contextlib.nullcontext():
            for group in self._groups:
                for turn in [[run] for run in group] if isinstance(group[0].plan.env, PythonEnv) else [group]:
                    _finish(turn, held, show)

    def result(self) -> SweepResult:
        members, errors = [run.result() for run in self.runs], [run.error for run in self.runs]
        return SweepResult(axes=self.axes, _members=members, _errors=errors)


def check_loggers(loggers: object) -> None:
    if loggers is not None and (not callable(loggers) or isinstance(loggers, type)):
        raise TypeError(
            "each member needs loggers of its own, so loggers must be a function from its name to a list, such as "
            "lambda name: [TensorBoard(f'logs/{name}')]."
        )


def finish_sweeps(
    sweeps: Sequence[Sweep], title: str, progress: bool, result: Callable[[], SweepResult | Comparison]
) -> None:
    """One after the other, with one bar. After Ctrl-C without a folder, `last_interrupted` has `result()`."""
    runs, saves = [run for each in sweeps for run in each.runs], sweeps[0].folder is not None

    def report(current: Sweep) -> None:
        returns = [x for run in current.runs if not run.error and not math.isnan(x := run.history.recent_return())]
        done = sum(run.total if run.error else min(run.step, run.total) for run in runs)
        show(done, float(np.mean(returns)) if returns else math.nan)

    with (
        interruption.keeping(lambda: None if saves or all(run.policy is None for run in runs) else result()),
        signals.deferred(saves=saves) as held,
        modes.keys_under_vmap(),
        progress_bar(title, sum(run.total for run in runs), enabled=progress) as show,
    ):
        for each in sweeps:
            each.finish(held, functools.partial(report, each))


class _Silent:
    def open(self, settings: Mapping[str, Any], step: int) -> None: ...
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


def _finish(group: list[Run], held: Signals, show: Callable[[], None]) -> None:
    is_batched = not isinstance(group[0].plan.env, PythonEnv)
    with contextlib.ExitStack() as stack:
        for run in group:
            stack.enter_context(run.opened())
            if is_batched:
                run.state = None  # All of them might not fit on one device. The driver reads each onto its own.
        try:
            run_to_end(group, batched.open_driver if is_batched else host.open_driver, held, show)
        except TrainingError as error:
            group[0].fail(error)
    for run in group:
        run.state = None  # All the buffers together might not fit.


def _program(agent: Any) -> Any:
    """Equal for agents that can go under one `vmap`."""
    leaves, structure = jax.tree.flatten(strongly_typed(agent))
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

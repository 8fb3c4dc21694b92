"""`sweep`."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import checks, modes, names
from jaxrl.core.arrays import strongly_typed
from jaxrl.core.protocols import AnyAgent
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.registry import Env
from jaxrl.loop import online, state_shapes
from jaxrl.loop.divergence import TrainingError
from jaxrl.storage import sweep_folder
from jaxrl.training import interruption, signals
from jaxrl.training.drivers import batched, host
from jaxrl.training.options import Plan
from jaxrl.training.progress import progress_bar
from jaxrl.training.runner import run_to_end
from jaxrl.training.session import Run
from jaxrl.training.signals import Signals
from jaxrl.training.sweep_results import SweepResult

_MOST_MEMBERS = 2**20


@modes.on_host()
def sweep(
    agent: AnyAgent,
    env: Env,
    *,
    steps: int,
    seeds: int | Sequence[int] = 8,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Env | None = None,
    checkpoint_every: int | None = None,
) -> SweepResult:
    """Train every seed with every combination of settings, and evaluate each final policy.

    Members that differ only in seeds and leaves are one compiled program, spread over JAX's devices. Static settings
    take turns, and so do all members on a Python environment. A member that diverges is flagged, and the rest go on.

    Args:
        seeds: The seeds, or how many to count from 0.
        grid: For some of the agent's settings, the values to try.
        out: A folder that gets a run's folder for each member. If it holds this sweep already, that resumes. The
            other arguments are those of `train`.
    """
    steps = online.checked_steps(agent, env, steps)
    plan = Plan(
        env=env,
        eval_env=eval_env,
        steps=steps,
        log_every=log_every,
        eval_every=steps if eval_every is None else eval_every,
        eval_episodes=eval_episodes,
        checkpoint_every=checkpoint_every,
        agent=agent,
        has_folder=out is not None,
    )
    axes = _axes(agent, grid or {}, seeds)
    folder = None if out is None else Path(os.path.expanduser(out))
    outs = itertools.repeat(None) if folder is None else sweep_folder.members(folder, sweep_folder.written_axes(axes))
    runs = [
        Run(_changed(agent, dict(zip(axes, point, strict=False))), plan, seed=seed, out=out, is_member=True)
        for (*point, seed), out in zip(itertools.product(*axes.values()), outs, strict=False)
    ]
    groups: dict[Any, list[Run]] = defaultdict(list)
    for run in runs:
        groups[_program(run.agent)].append(run)
    for group in groups.values():
        state_shapes.state(group[0].agent, env)  # Settings that cannot work should not be found hours in.

    def report() -> None:
        returns = [score for run in runs if not run.error and not math.isnan(score := run.history.recent_return())]
        done = sum(run.total if run.error else min(run.step, run.total) for run in runs)
        show(done, float(np.mean(returns)) if returns else math.nan)

    def result() -> SweepResult:
        return SweepResult(axes=axes, _members=[run.result() for run in runs], _errors=[run.error for run in runs])

    with (
        interruption.keeping(lambda: None if folder or all(run.policy is None for run in runs) else result()),
        signals.deferred(saves=folder is not None) as held,
        modes.keys_under_vmap(),
        contextlib.ExitStack() as stack,
    ):
        if folder is not None:
            stack.enter_context(sweep_folder.owned(folder.absolute(), sweep_folder.written_axes(axes)))
        title = f"{type(agent).__name__} x {len(runs)}"
        show = stack.enter_context(progress_bar(title, sum(run.total for run in runs), enabled=progress))
        for group in [[run] for run in runs] if isinstance(env, PythonEnv) else groups.values():
            _finish(group, held, report)
    return result()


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


def _axes(agent: Any, grid: Mapping[str, Iterable[Any]], seeds: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be like {{'learning_rate': [1e-4, 1e-3]}}, but is {grid!r}.")
    axes = {}
    for name, values in grid.items():
        names.look_up("setting", name, {field.name: field for field in dataclasses.fields(agent)})
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid[{name!r}] must be a list of values, but is {values!r}.")
        listed = values.tolist() if isinstance(values, np.ndarray | jax.Array) else values
        axes[name] = tuple(getattr(_changed(agent, {name: value}), name) for value in listed)
    seeds = seeds if isinstance(seeds, Iterable) else range(checks.count("seeds", seeds))
    seeds = list(itertools.islice(seeds, _MOST_MEMBERS + 1))
    if len(seeds) * math.prod(map(len, axes.values())) > _MOST_MEMBERS:
        raise ValueError(f"seeds and grid make over {_MOST_MEMBERS:,} runs; for one given seed, pass seeds=[seed].")
    axes["seed"] = tuple(checks.seed("each seed", seed) for seed in np.asarray(seeds).tolist())
    for name, values in sweep_folder.written_axes(axes).items():
        if not values or len({json.dumps(value) for value in values}) < len(values):
            raise ValueError(f"{name} needs one or more values that can be told apart, but has {values}.")
    return axes


def _changed(agent: Any, settings: dict[str, Any]) -> Any:
    return dataclasses.replace(agent, **settings) if settings else agent


def _program(agent: Any) -> Any:
    """Equal for agents that can go under one `vmap`."""
    leaves, structure = jax.tree.flatten(strongly_typed(agent))
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

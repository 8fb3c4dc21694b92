"""Running a sweep over seeds for each agent on each task."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import modes
from jaxrl.envs.registry import Env
from jaxrl.interfaces.protocols import AnyAgent
from jaxrl.storage import comparison_folder
from jaxrl.storage.env_config import EnvConfig
from jaxrl.storage.fingerprint import differences
from jaxrl.training.experiments.comparison_results import Comparison
from jaxrl.training.experiments.sweeps import MemberLoggers, Sweep, check_loggers, finish_sweeps
from jaxrl.training.plan import Clock


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairing:
    """One agent on one task. `options` are as `sweep` takes them, but for `out` and `loggers`."""

    agent: AnyAgent
    env: Env
    options: Mapping[str, Any]


@modes.on_host()
def run_comparison(
    cells: Mapping[tuple[str, str], Pairing],
    *,
    seeds: int | Sequence[int],
    out: str | os.PathLike[str] | None,
    progress: bool,
    loggers: MemberLoggers | None,
) -> Comparison:
    """`cells` has every pair of an agent's and a task's name. All are checked before any is trained."""
    agents, tasks = (tuple(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    comparison_folder.check_names(agents, tasks)
    check_loggers(loggers)
    folder = None if out is None else Path(os.path.expanduser(out)).absolute()
    seeds = list(seeds) if isinstance(seeds, Iterator) else seeds

    sweeps, clock = {}, Clock()
    for (agent, task), cell in cells.items():
        place = comparison_folder.place(agent, task)
        with blaming(agent, task):
            sweeps[agent, task] = Sweep(
                cell.agent,
                cell.env,
                seeds=seeds,
                out=folder and folder / place,
                loggers=loggers,
                place=f"{place}/",
                clock=clock,
                **cell.options,
            )
            if found := list(differences(_terms(sweeps[agents[0], task]), _terms(sweeps[agent, task]))):
                raise ValueError(
                    f"it would not be scored as {agents[0]} is: {'; '.join(found)}. Set that for all agents."
                )

    def result() -> Comparison:
        return Comparison(agents=agents, tasks=tasks, _sweeps={key: each.result() for key, each in sweeps.items()})

    with comparison_folder.owned(folder, agents, tasks) if folder else contextlib.nullcontext():
        finish_sweeps(list(sweeps.values()), f"{len(agents)} agents x {len(tasks)} tasks", progress, result)
    return result()


def _terms(sweep: Sweep) -> dict[str, object]:
    """What the scores in one column must share. Each agent may observe the task through wrappers of its own."""
    plan = sweep.runs[0].plan
    recipe = EnvConfig.of(plan.eval_env).recipe
    task = {name: getattr(recipe, name, None) for name in ("backend", "task_settings", "max_episode_steps")}
    stopping = {"stop_return": plan.stop_return, "eval_every": None if plan.stop_return is None else plan.eval_every}
    return task | stopping | {"steps": plan.steps, "eval_episodes": plan.eval_episodes}


@contextlib.contextmanager
def blaming(agent: str, task: str) -> Iterator[None]:
    """Say which pair cannot work."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"{agent} on {task}: {error}",)
        raise

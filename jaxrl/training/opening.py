"""Opening a run: taking its folder, resuming from what that holds, and opening its loggers."""

import contextlib
import dataclasses
import logging
import math
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxrl.accel import memory_limits, precision
from jaxrl.core.counter import Counter
from jaxrl.interfaces import contract
from jaxrl.loop.divergence import TrainingError
from jaxrl.loop.state import RunState
from jaxrl.storage.run_config import RunConfig
from jaxrl.storage.run_folder import Checkpoint, RunFolder, SavedPolicy
from jaxrl.training import curriculum, resuming
from jaxrl.training.session import Run
from jaxrl.training.warm_start.report import InitReport

_SAME_IN_ALL_PROCESSES = ("observation_space", "action_space", "environment", "init", "prefill")


def check_folder(run: Run) -> RunConfig | None:
    """Refuse, without writing, what `open_run` would. Gives the config of the run that is there, if it has begun."""
    if run.folder is None or not run.folder.has_config:
        return None
    _accepted_changes(run, run.folder, saved := run.folder.config())
    return saved if run.folder.checkpoint_steps() or saved.diverged else None


@contextlib.contextmanager
def open_run(run: Run) -> Iterator[None]:
    """Take the folder and what it holds, and open the loggers."""
    with contextlib.ExitStack() as stack:
        if run.processes.are_several:
            shared = {name: run.config.table()["record"].get(name) for name in _SAME_IN_ALL_PROCESSES}
            run.processes.check_same(run.config.table() | {"record": shared})
        with run.processes.together():
            if run.folder is not None:
                shapes = run.plan.shapes(run.agent)
                if run.plan.mesh is not None:
                    memory_limits.check_fits(
                        "a checkpoint passes through one device, and this one", memory_limits.size_of(shapes)
                    )
                saved = stack.enter_context(run.folder.owned(run.config, is_locked=run.member is not None))
                _resume(run, run.folder, saved, shapes)
            if run.plan.init and run.step == 0 and run.processes.is_leader:
                logging.getLogger("jaxrl").info(f"starting {InitReport._read(run.plan.init.record)}.")
            for logger in () if run.is_finished or run.is_stopped else run.loggers:
                logger.open(run.config.table(), run.step)
                stack.callback(logger.close)
        if run.processes.are_several:
            _follow_leader(run)
        run.first_step = run.step
        yield


def _follow_leader(run: Run) -> None:
    """Take up the run where the leader's folder left it."""
    ours = {"step": run.step, "row": int(run.history.last["step"]), "keeps": int(run.keeps_checkpoints)}
    agreed = {name: count.exact() for name, count in run.processes.leaders(jax.tree.map(Counter.of, ours)).items()}
    run.keeps_checkpoints = bool(agreed["keeps"])
    if agreed["step"]:
        blank = run.state or jax.tree.map(jnp.zeros_like, run.plan.shapes(run.agent))
        run.state = run.processes.leaders(blank)
        run.step = run.saved_step = agreed["step"]
        run.history.last["step"], run.policy = agreed["row"], run.greedy_policy(run.state.learner)


def _accepted_changes(run: Run, folder: RunFolder, saved: RunConfig) -> list[str]:
    resuming.check_same(folder, saved, run.config, run.agent)
    if run.member is not None:
        resuming.check_length(folder, saved, run.config, run.total)
    changes = resuming.changes(
        folder, saved, run.config, is_member=run.member is not None, is_accepted=run.plan.accept_changes
    )
    if changes and not run.plan.accept_changes:
        raise resuming.refusal(folder, changes)
    return changes


def _resume(run: Run, folder: RunFolder, saved: RunConfig, shapes: RunState) -> None:
    changes, logger = _accepted_changes(run, folder, saved), logging.getLogger("jaxrl")
    # `train` tries again, since the environment may have been mended.
    if run.member is not None and saved.diverged and not changes:
        run.error, run.history, run.config = TrainingError(*saved.diverged), folder.history(), saved
        return
    if checkpoint := folder.latest(shapes):
        _take_up(run, folder, checkpoint)
    if changes:
        logger.info(f"accepting that {'; '.join(changes)}. The best score starts afresh.")
        folder.rewind(run.step)
        _score_afresh(run, folder)
    else:
        run.best = folder.policy_or_warning("best", jax.eval_shape(run.greedy_policy, shapes.learner))
        if run.is_finished:
            run.config = saved
            return
        folder.rewind(run.step)
        if checkpoint:
            evaluation = saved.evaluation if folder.has_best else None
            run.config = dataclasses.replace(
                run.config,
                code=saved.code.continued(run.config.code),
                evaluation=evaluation or run.config.evaluation,
            )
    stretched_at = run.step if checkpoint and run.horizon != checkpoint.horizon else saved.stretched_at
    run.config = dataclasses.replace(run.config, horizon=run.horizon, stretched_at=stretched_at)
    folder.write_config(run.config)
    if checkpoint and not run.is_finished:
        logger.info(f"resuming {folder.path} from step {run.step:,}.")
        if run.plan.steps > checkpoint.horizon:
            _warn_of_extension(run, checkpoint.horizon)


def _take_up(run: Run, folder: RunFolder, checkpoint: Checkpoint) -> None:
    run.history, run.horizon = checkpoint.history, checkpoint.horizon
    run.step = run.saved_step = checkpoint.state.steps
    if run.step < min(contract.warmup_steps(run.agent), run.total):
        raise ValueError(f"{folder.path} holds a run that ended within its warm-up; choose another folder.")
    learner = checkpoint.state.learner
    if run.step < run.total:
        run.horizon = resuming.horizon_for(run.agent, learner, step=run.step, horizon=run.horizon, steps=run.plan.steps)
    run.state, run.policy = run.with_horizon(checkpoint.state), run.greedy_policy(learner)
    progress = min(run.step / run.horizon, 1.0)
    run.task_settings = curriculum.scheduled(run.plan.curriculum, progress) | checkpoint.task_settings
    shapes = jax.eval_shape(run.greedy_policy, learner)
    run.earlier = folder.policy_or_warning("earlier", shapes)
    # A crash may have come between the checkpoint and the policy.
    if (stored := folder.policy_or_warning("policy", shapes)) is None or stored.step < run.step:
        folder.write_policy("policy", SavedPolicy(policy=run.policy, step=run.step))


def _score_afresh(run: Run, folder: RunFolder) -> None:
    """The checkpoint's own score stands for the run in a sweep's table, and decides on `stop_return`."""
    folder.set_best_aside()
    last = run.history.last
    if (
        run.state
        and run.plan.eval_every
        and last["step"] == run.step
        and not all(math.isnan(last.get(name, math.nan)) for name in run.evaluator.columns)
    ):
        with precision.applied(run.plan.precision):
            run.history.rescore(run.evaluate(run.state.learner))
        folder.replace_last_row(run.history.last)


def _warn_of_extension(run: Run, old_horizon: int) -> None:
    schedules = f"schedules keep their first horizon of {old_horizon:,}, and stay at their end after it"
    if run.horizon != old_horizon:
        schedules = (
            f"the learning rate would be 0 after step {old_horizon:,}, so schedules are stretched to the new end"
        )
    warnings.warn(f"extending the run to {run.plan.steps:,} steps; {schedules}.", stacklevel=7)

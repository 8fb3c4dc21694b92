"""One run's bookkeeping between chunks: its history, evaluation, callbacks and folder."""

import collections
import contextlib
import copy
import dataclasses
import functools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import targets
from jaxrl.accel import memory_limits, precision
from jaxrl.core.counter import Counter
from jaxrl.envs import info
from jaxrl.evaluation.episodes import evaluate, info_means
from jaxrl.interfaces import contract
from jaxrl.interfaces.value_checks import InvalidValueError
from jaxrl.loop.divergence import TrainingError
from jaxrl.loop.state import RunState
from jaxrl.storage.fingerprint import Fingerprint
from jaxrl.storage.history import Entry, History, is_of_evaluation
from jaxrl.storage.run_config import EvaluationConfig, RunConfig
from jaxrl.storage.run_folder import Checkpoint, RunFolder, SavedPolicy
from jaxrl.training import curriculum, resuming
from jaxrl.training.curriculum import TaskSettings
from jaxrl.training.loggers import Logger, numbers_in
from jaxrl.training.multiprocess import Processes
from jaxrl.training.plan import Plan
from jaxrl.training.results import Report, Result, StopTraining
from jaxrl.training.signals import Signals
from jaxrl.training.warm_start.report import InitReport

_copy = jax.jit(targets.init)
_SAME_IN_ALL_PROCESSES = ("observation_space", "action_space", "environment", "init", "prefill")


class Run:
    """Use it within `opened`.

    Attributes:
        state: `None` before the start, and while a driver has it.
        total: The step at which it ends.
        horizon: The step at which its schedules end.
        error: Why it ended early.
        is_stopped: It goes no further in this call.
        task_settings: What the curriculum has set.
    """

    def __init__(
        self,
        agent: Any,
        plan: Plan,
        *,
        seed: int,
        out: str | os.PathLike[str] | None,
        loggers: Sequence[Logger] = (),
        member: str | None = None,
    ) -> None:
        """`member` is its name in a sweep."""
        if not isinstance(loggers, Sequence) or not all(isinstance(each, Logger) for each in loggers):
            raise TypeError("loggers must be a list of objects with the methods open, log and close.")
        self.agent, self.plan, self.seed = agent, plan, seed
        self.processes, self.keeps_checkpoints = Processes(are_several=plan.has_several_hosts), out is not None
        callbacks = plan.callbacks
        if not self.processes.is_leader:
            out, callbacks, loggers = None, (), ()
        self.folder = None if out is None else RunFolder(out)
        self._callbacks, self._loggers, self._member = callbacks, loggers, member
        self.stride = plan.stride(agent)
        self.total = self.rounded(plan.steps)
        self.step, self.horizon, self.history = 0, plan.steps, History()
        self.state: RunState | None = None
        self.error: TrainingError | None = None
        self.is_stopped = False
        self.policy: Any = None
        self._unwritten: collections.deque[Entry] = collections.deque()
        self._best: SavedPolicy | None = None
        self._first_step, self._saved_step, self.signals = 0, 0, Signals()
        self.task_settings = curriculum.scheduled(plan.curriculum, 0.0)
        self._unseen_keys = list(plan.info_keys)

    @property
    def is_finished(self) -> bool:
        """At the end, the last row may still be owed, if its evaluation failed."""
        is_at_end = self.step > self.total or self.history.last["step"] == self.total
        has_stopped = (
            self.step == self.history.last["step"] and not self.processes.are_several and self.has_reached_return()
        )
        return self.error is not None or is_at_end or has_stopped

    def is_out_of_time(self) -> bool:
        return self.plan.clock.is_past(self.plan.max_seconds)

    def has_reached_return(self) -> bool:
        """By the rows so far. Only the leader has those from before a resume."""
        if (plan := self.plan).stop_return is None or not self.processes.is_leader:
            return False
        if plan.eval_every is None:
            return self.history.return_of_latest(plan.eval_episodes) >= plan.stop_return
        return self.history.last.get("eval_return", math.nan) >= plan.stop_return

    @functools.cached_property
    def config(self) -> RunConfig:
        return self.plan.config(self.agent, self.seed)

    @functools.cached_property
    def _measure(self) -> Callable[[Any, float], dict[str, float]]:
        return self.plan.measurer(self.agent)

    def rounded(self, steps: int) -> int:
        """Up to whole iterations."""
        return -(-steps // self.stride) * self.stride

    def check_folder(self) -> RunConfig | None:
        """Refuse, without writing, what `opened` would. Gives the config of the run that is there, if it has begun."""
        if self.folder is None or not self.folder.has_config:
            return None
        self._accepted_changes(self.folder, saved := self.folder.config())
        return saved if self.folder.checkpoint_steps() or saved.diverged else None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Take the folder and what it holds, and open the loggers."""
        with contextlib.ExitStack() as stack:
            if self.processes.are_several:
                shared = {name: self.config.table()["record"].get(name) for name in _SAME_IN_ALL_PROCESSES}
                self.processes.check_same(self.config.table() | {"record": shared})
            with self.processes.together():
                if self.folder is not None:
                    shapes = self.plan.shapes(self.agent)
                    if self.plan.mesh is not None:
                        memory_limits.check_fits(
                            "a checkpoint passes through one device, and this one", memory_limits.size_of(shapes)
                        )
                    saved = stack.enter_context(self.folder.owned(self.config, is_locked=self._member is not None))
                    self._resume(self.folder, saved, shapes)
                if self.plan.init and self.step == 0 and self.processes.is_leader:
                    logging.getLogger("jaxrl").info(f"starting {InitReport._read(self.plan.init.record)}.")
                for logger in () if self.is_finished or self.is_stopped else self._loggers:
                    logger.open(self.config.table(), self.step)
                    stack.callback(logger.close)
            if self.processes.are_several:
                self._follow_leader()
            self._first_step = self.step
            yield

    def next_pause(self) -> int:
        """The step that a chunk must end at. That is each row's, unless only the history and a folder take rows."""
        plan = self.plan
        is_watched = self._callbacks or self._loggers or self.processes.are_several or plan.measures_rows
        acts_on_rows = plan.curriculum is not None or (plan.stop_return is not None and plan.eval_every is None)
        return plan.next_row(self.step) if is_watched or acts_on_rows else plan.next_evaluation(self.step)

    def take_in(self, metrics: dict[str, np.ndarray], error: TrainingError | None) -> None:
        """Account for a chunk's iterations, and close the rows that lie within it, up to any divergence."""
        self.plan.clock.has_trained = True
        self._warn_of_absent_keys(metrics)
        while left := len(metrics["step"]):
            taken = min(left, self.rounded(self.plan.next_row(self.step) - self.step) // self.stride)
            self.history.add({name: values[:taken] for name, values in metrics.items()})
            self.step, metrics = self.step + taken * self.stride, {name: x[taken:] for name, x in metrics.items()}
            if taken < left and (error is None or self.step < error.step):
                self.history.close_row(self.step, **self._not_evaluated(), **curriculum.columns(self.task_settings))
                if self.folder is not None:
                    self._unwritten.append(self.history.last)

    def write_rows(self) -> None:
        """Add those that `take_in` has closed to the folder. A checkpoint must not get ahead of them."""
        while self.folder is not None and self._unwritten:
            self.folder.add_row(self._unwritten[0])
            self._unwritten.popleft()

    def close_row(self, learner: Callable[[], Any], change_task: Callable[[TaskSettings], None] | None) -> bool:
        """Evaluate if that is due, and pass the row on. Says whether a callback asked to stop.

        Args:
            change_task: For the curriculum; `None` for a row that an uninterrupted run would not have.
        """
        plan, progress = self.plan, min(self.step / self.horizon, 1.0)
        is_due = plan.eval_every is not None and self.step >= plan.next_evaluation(int(self.history.last["step"]))
        measured = self._measure(learner, progress) | (self._evaluate(learner()) if is_due else self._not_evaluated())
        measured |= curriculum.columns(self.task_settings)
        row = self.history.next_row(self.step, **measured)
        report = self._report(row, learner()) if self._callbacks or callable(plan.curriculum) else None

        # These come first, so that the row is still owed if one of them fails.
        changes, stops = {}, False
        if plan.curriculum is not None and change_task is not None:
            try:
                changes = curriculum.next_values(plan.curriculum, report, progress)
            except StopTraining:
                stops = True
            if changes:
                change_task(changes)
        if self.folder is not None:
            self.folder.add_row(row)
        self.task_settings = self.task_settings | changes

        try:
            for callback in self._callbacks if report else ():
                try:
                    callback(cast(Report, report))
                except StopTraining:
                    stops = True
        finally:
            recorded = report._recorded if report else {}
            self.history.close_row(self.step, **measured, **recorded)
            if recorded and self.folder is not None:
                self.folder.replace_last_row(self.history.last)
            for logger in self._loggers:
                logger.log(self.step, numbers_in(self.history.last))
        return stops

    def save(self, state: Callable[[], RunState]) -> None:
        if not self.keeps_checkpoints or self.step <= self._saved_step:
            return
        self.write_rows()
        checkpoint = Checkpoint(
            state=self.processes.gathered(state()),
            history=self.history,
            horizon=self.horizon,
            task_settings=self.task_settings,
        )
        with self.processes.together():
            if self.folder is not None:
                self.folder.add_checkpoint(checkpoint)
                self._saved_step = self.step
                self.folder.write_policy(
                    "policy", SavedPolicy(policy=self._greedy(checkpoint.state.learner), step=self.step)
                )
        self._saved_step = self.step

    def saved_state(self) -> RunState:
        """Read again the checkpoint at this step."""
        checkpoint = self.folder.latest(self.plan.shapes(self.agent)) if self.folder else None
        if checkpoint is None or checkpoint.state.steps != self.step:
            raise OSError(f"the checkpoint at step {self.step:,} has gone from under the run; start it again.")
        return self._on_its_horizon(checkpoint.state)

    def fail(self, error: TrainingError) -> None:
        self.error = error
        self.config = dataclasses.replace(self.config, diverged=(error.quantity, error.step))
        if self.folder is not None and (self._member is not None or self.history.last["step"]):
            self.folder.write_config(self.config)

    def forget_state(self, code: Fingerprint, evaluation: EvaluationConfig | None) -> None:
        """Given the code as the run has left it, no longer compare the values that the run itself has changed."""
        config = self.config.without_state(self.plan.code_at_start, (code, evaluation))
        if self.folder is not None and config != self.config:
            self.config = config
            self.folder.write_config(config)

    def result(self) -> Result:
        return Result(
            agent=self.agent,
            env=self.plan.env,
            steps=self.step,
            policy=self.policy,
            best_policy=None if self._best is None else self._best.policy,
            history=self.history.columns(),
            state=self.state,
            new_steps=self.step - self._first_step,
            _config=self.config,
            folder=self.folder.as_given() if self.folder else None,
        )

    def _follow_leader(self) -> None:
        """Take up the run where the leader's folder left it."""
        ours = {"step": self.step, "row": int(self.history.last["step"]), "keeps": int(self.keeps_checkpoints)}
        agreed = {name: count.exact() for name, count in self.processes.leaders(jax.tree.map(Counter.of, ours)).items()}
        self.keeps_checkpoints = bool(agreed["keeps"])
        if agreed["step"]:
            blank = self.state or jax.tree.map(jnp.zeros_like, self.plan.shapes(self.agent))
            self.state = self.processes.leaders(blank)
            self.step = self._saved_step = agreed["step"]
            self.history.last["step"], self.policy = agreed["row"], self._greedy(self.state.learner)

    def _greedy(self, learner: Any) -> Any:
        return self.agent.policy(learner, explore=False)

    def _report(self, row: Entry, learner: Any) -> Report:
        kept = _copy(learner)  # The next chunk takes over the state's memory.
        policy, settings = self._greedy(kept), copy.deepcopy(self.task_settings)
        return Report(
            step=self.step, metrics=dict(row), learner=kept, policy=policy, task_settings=settings, member=self._member
        )

    def _warn_of_absent_keys(self, metrics: dict[str, np.ndarray]) -> None:
        if self._unseen_keys and np.any(metrics.get("episodes", 0)):
            keys, self._unseen_keys = self._unseen_keys, []
            for key in (key for key in keys if not np.any(metrics.get(info.COUNT + info.column(key), 1))):
                warnings.warn(info.absence(key), stacklevel=10)

    def _not_evaluated(self) -> Entry:
        columns = ("eval_return", *filter(is_of_evaluation, self.history.last)) if self.plan.eval_every else ()
        return dict.fromkeys(columns, math.nan)

    def _evaluate(self, learner: Any) -> Entry:
        policy, plan = self._greedy(_copy(learner)), self.plan
        try:
            found = evaluate(
                policy, plan.eval_env, episodes=plan.eval_episodes, seed=self.seed, info_keys=plan.info_keys
            )
        except InvalidValueError as error:
            raise TrainingError(error.quantity, self.step) from error
        if (score := found.mean_return) > (self._best.score if self._best else -math.inf):
            self._best = SavedPolicy(policy=policy, step=self.step, score=score)
            if self.folder is not None:
                self.folder.write_policy("best", self._best)
        return {f"eval_{name}": x for name, x in ({"return": score} | info_means(found, plan.info_keys)).items()}

    def _accepted_changes(self, folder: RunFolder, saved: RunConfig) -> list[str]:
        resuming.check_same(folder, saved, self.config, self.agent)
        if self._member is not None:
            resuming.check_length(folder, saved, self.config, self.total)
        changes = resuming.changes(
            folder, saved, self.config, is_member=self._member is not None, is_accepted=self.plan.accept_changes
        )
        if changes and not self.plan.accept_changes:
            raise resuming.refusal(folder, changes)
        return changes

    def _resume(self, folder: RunFolder, saved: RunConfig, shapes: RunState) -> None:
        changes, logger = self._accepted_changes(folder, saved), logging.getLogger("jaxrl")
        # `train` tries again, since the environment may have been mended.
        if self._member is not None and saved.diverged and not changes:
            self.error, self.history, self.config = TrainingError(*saved.diverged), folder.history(), saved
            return
        if checkpoint := folder.latest(shapes):
            self._take_up(folder, checkpoint)
        if changes:
            logger.info(f"accepting that {'; '.join(changes)}. The best score starts afresh.")
            folder.rewind(self.step)
            self._score_afresh(folder)
        else:
            self._best = folder.policy_or_warning("best", jax.eval_shape(self._greedy, shapes.learner))
            if self.is_finished:
                self.config = saved
                return
            folder.rewind(self.step)
            if checkpoint:
                evaluation = saved.evaluation if folder.has_best else None
                self.config = dataclasses.replace(
                    self.config,
                    code=saved.code.continued(self.config.code),
                    evaluation=evaluation or self.config.evaluation,
                )
        stretched_at = self.step if checkpoint and self.horizon != checkpoint.horizon else saved.stretched_at
        self.config = dataclasses.replace(self.config, horizon=self.horizon, stretched_at=stretched_at)
        folder.write_config(self.config)
        if checkpoint and not self.is_finished:
            logger.info(f"resuming {folder.path} from step {self.step:,}.")
            if self.plan.steps > checkpoint.horizon:
                self._warn_of_extension(checkpoint.horizon)

    def _take_up(self, folder: RunFolder, checkpoint: Checkpoint) -> None:
        self.history, self.horizon = checkpoint.history, checkpoint.horizon
        self.step = self._saved_step = checkpoint.state.steps
        if self.step < min(contract.warmup_steps(self.agent), self.total):
            raise ValueError(f"{folder.path} holds a run that ended within its warm-up; choose another folder.")
        learner = checkpoint.state.learner
        if self.step < self.total:
            self.horizon = resuming.horizon_for(
                self.agent, learner, step=self.step, horizon=self.horizon, steps=self.plan.steps
            )
        self.state, self.policy = self._on_its_horizon(checkpoint.state), self._greedy(learner)
        progress = min(self.step / self.horizon, 1.0)
        self.task_settings = curriculum.scheduled(self.plan.curriculum, progress) | checkpoint.task_settings
        # A crash may have come between the checkpoint and the policy.
        if (
            stored := folder.policy_or_warning("policy", jax.eval_shape(self._greedy, learner))
        ) is None or stored.step < self.step:
            folder.write_policy("policy", SavedPolicy(policy=self.policy, step=self.step))

    def _on_its_horizon(self, state: RunState) -> RunState:
        return state.replace(horizon=jnp.full_like(state.horizon, float(self.horizon)))

    def _score_afresh(self, folder: RunFolder) -> None:
        """The checkpoint's own score stands for the run in a sweep's table, and decides on `stop_return`."""
        folder.set_best_aside()
        last = self.history.last
        if (
            self.state
            and self.plan.eval_every
            and last["step"] == self.step
            and not math.isnan(last.get("eval_return", math.nan))
        ):
            with precision.applied(self.plan.precision):
                self.history.rescore(self._evaluate(self.state.learner))
            folder.replace_last_row(self.history.last)

    def _warn_of_extension(self, old_horizon: int) -> None:
        schedules = f"schedules keep their first horizon of {old_horizon:,}, and stay at their end after it"
        if self.horizon != old_horizon:
            schedules = (
                f"the learning rate would be 0 after step {old_horizon:,}, so schedules are stretched to the new end"
            )
        warnings.warn(f"extending the run to {self.plan.steps:,} steps; {schedules}.", stacklevel=7)

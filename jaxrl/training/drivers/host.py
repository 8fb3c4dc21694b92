"""One run from a Python loop round compiled calls: on Python environments, or with workers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.accel import memory_limits
from jaxrl.arrays import strongly_typed
from jaxrl.core.counter import Counter
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import info
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.envs.host.env import PythonEnv, opened, seeds_from
from jaxrl.envs.registry import Env
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import AnyAgent, FollowsEpisodes, ToleratesLag
from jaxrl.loop import data_parallel, goals, iteration, online, supplying
from jaxrl.loop.divergence import TrainingError
from jaxrl.loop.iteration import EPISODE_METRICS, Row
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec
from jaxrl.system import cpu
from jaxrl.training.curriculum import TaskSettings
from jaxrl.training.drivers import ray_pool
from jaxrl.training.drivers.base import Driver, SingleDriver
from jaxrl.training.drivers.jit_options import jit_donated, jit_fast_compile
from jaxrl.training.drivers.sources import Collected, InvalidValueAt, Local, OutOfTime, Source
from jaxrl.training.session import Run
from jaxrl.training.signals import Signals


@contextlib.contextmanager
def open_driver(runs: Sequence[Run], cohort: dict[int, Run]) -> Iterator[Driver]:
    (run,) = runs
    plan, env, mesh = run.plan, run.plan.env, run.plan.mesh
    agent, key = strongly_typed(run.agent), run.state.key if run.state else key_from(run.seed)
    warmup = 0 if run.state else online.warmup_iterations(agent, env, plan.steps)
    at_random = plan.init is None
    cpu.keep_freed_memory()
    curriculum = None if plan.curriculum is None else run.task_settings
    with (
        _source(run, agent, key, warmup if at_random else 0) as source,
        goals.with_env(agent, env, source.instances if isinstance(source, Local) else (), curriculum) as bound,
    ):
        if run.state:
            state, run.state = data_parallel.placed(run.state, mesh) if mesh else run.state, None
            state = jit_donated(_end_episodes, "mesh")(agent, env.spec, state, mesh)
        else:
            arguments = (
                key,
                agent,
                strongly_typed(env._for_tracing()),
                float(run.horizon),
                0,
                online.recorded(agent, env, plan.prefill),
                plan.transfer,
            )
            start = memory_limits.guarded(data_parallel.start if mesh else jit_fast_compile(online.init_run, "warmup"))
            state = start(*arguments, mesh) if mesh else start(*arguments)
        # A curriculum's change would come a rollout late, and an update that relabels goals calls the environment.
        may_lag = isinstance(agent, ToleratesLag) and agent.allows_policy_lag and curriculum is None and not bound.goals
        driver = _Host(state, bound, env, source, mesh, run.signals, run.total if may_lag and not plan.workers else 0)
        for _ in range(warmup):
            driver.iterate(learns=False, at_random=at_random)
        yield driver


@contextlib.contextmanager
def _source(run: Run, agent: AnyAgent, key: Key, warmup: int) -> Iterator[Source]:
    plan, env = run.plan, supplying.keep_info(agent, goals.keeping_info(agent, run.plan.env))
    if plan.workers:
        orders = ray_pool.Orders(
            workers=plan.workers, lag=plan.max_policy_lag, warmup=warmup, total=(run.total - run.step) // run.stride
        )
        with ray_pool.open_pool(agent, env, key, orders, run.signals) as workers:
            yield workers
        return
    seeds = seeds_from(key, env.num_envs)
    with opened(cast(PythonEnv, env), size=env.num_envs, seed=seeds[0]) as episodes:
        if run.task_settings:
            episodes.set_attributes(run.task_settings)
        episodes.reset(seeds)
        yield Local(agent, env.spec, episodes, run.is_out_of_time, is_sharded=plan.mesh is not None)


class _Update(NamedTuple):
    """One that may still be running. The warm-up's have no `totals`, and leave no row."""

    begin: int
    row: Row
    totals: dict[str, float] | None


class _Host(SingleDriver):
    """Up to the step `overlaps_until`, the environments play the next rollout during each update.

    That rollout always has the weights from before the update, so results depend neither on timing nor on pauses.
    """

    def __init__(
        self,
        state: RunState,
        bound: goals.Bound,
        env: Env,
        source: Source,
        mesh: Mesh | None,
        signals: Signals,
        overlaps_until: int,
    ) -> None:
        super().__init__(state)
        self._agent, self._spec, self._source, self._mesh = bound.agent, env.spec, source, mesh
        self._bound, self._signals, self._info_keys = bound, signals, env._info_keys
        self._step, self._overlaps_until = state.steps, overlaps_until
        self._ahead: Collected | None = None
        self._started: list[_Update] = []
        self._rows: list[tuple[Row, dict[str, float]]] = []
        self._learn_from = {
            learns: memory_limits.guarded(jit_donated(_learn_from, "learns", "mesh")) for learns in (False, True)
        }

    def advance(self, iterations: int) -> None:
        try:
            with contextlib.suppress(OutOfTime):
                for _ in range(iterations):
                    self.iterate(learns=True)
        finally:
            self._finish_updates()
        self._check_weights()

    def change_task(self, settings: TaskSettings) -> None:
        cast(Local, self._source).set_attributes(settings)  # A run with workers has no curriculum.
        self._bound.set_attributes(settings)

    def take_metrics(self) -> dict[str, np.ndarray]:
        rows, self._rows = self._rows, []
        if not rows:
            return {}
        columns = rows[0][0].columns(np.array([row.values for row, _ in rows]))
        columns |= {name: np.array([own[name] for _, own in rows]) for name in rows[0][1]}
        return {name: values[None] for name, values in columns.items()}

    def learner(self, slot: int) -> PyTree:
        return data_parallel.local_learner(self._state) if self._mesh else self._state.learner

    def iterate(self, *, learns: bool, at_random: bool = False) -> None:
        got, self._ahead = self._ahead or self._collect(self._step, learns=not at_random), None
        end, waiting = self._step + self._agent.rollout_length * self._spec.num_envs, [got]
        self._state = self._state.replace(collector=self._state.collector.replace(memory=got.memory))

        def start_update() -> None:
            with self._signals.held():
                self._start_update(waiting.pop(), learns)
                self._step = end

        try:
            if learns and end < self._overlaps_until:
                self._ahead = self._collect(end, learns=True, meanwhile=start_update)
        finally:
            if waiting:
                start_update()
        self._finish_updates(leaving=int(self._ahead is not None))

    def _collect(self, begin: int, *, learns: bool, **overlapping: Callable[[], None]) -> Collected:
        try:
            with self._signals.interruptible():
                got = self._source.collect(self._state, self.learner(0), learns=learns, **overlapping)
                got.rollout = supplying.add_labels(self._agent, self._spec, got.rollout)
        except InvalidValueAt as error:
            self._check_weights()
            # The environment's values came from the step before, and the rest would have been the next one's.
            taken = error.time + (not error.quantity.startswith(value_checks.FROM_A_STEP) or begin + error.time == 0)
            raise TrainingError(error.quantity, begin + taken * self._spec.num_envs) from None
        if python_goals := self._bound.goals:
            infos = got.rollout.info.pop(info.WHOLE)
            got.rollout = got.rollout.replace(info=got.rollout.info or None)
            python_goals.check(got.rollout, infos)
        return got

    def _start_update(self, got: Collected, learns: bool) -> None:
        agent, spec, state, self.is_intact = self._agent, self._spec, self._state, False
        if got.has_restarted:
            state = jit_donated(_end_episodes, "mesh")(agent, spec, state, self._mesh)
        self._state, row = self._learn_from[learns](agent, spec, state, got.rollout, got.ended, learns, self._mesh)
        if python_goals := self._bound.goals:
            jax.block_until_ready(self._state)
            python_goals.raise_if_failed()
        totals = supplying.drop_unreported(got.metrics, self._info_keys) if learns else None
        self._started.append(_Update(self._step, row, totals))
        self.is_intact = True

    def _finish_updates(self, *, leaving: int = 0) -> None:
        """Wait for the updates' rows, and check them. After an error, the later ones mean nothing."""
        while len(self._started) > leaving:
            (begin, row, totals), *later = self._started
            was_intact, self.is_intact, self._started = self.is_intact, False, []
            if row.has_fault(np.asarray(row.values)[None]):
                iteration.first_fault(self._state.fault, Counter.of(begin), row, row.values[None], 1).raise_if_found()
            self._rows += [] if totals is None else [(row, totals)]
            self.is_intact, self._started = was_intact, later

    def _check_weights(self) -> None:
        _weight_fault(self._agent, self._state.learner, self._state.fault, self._state.count).raise_if_found()


def _end_episodes(agent: AnyAgent, spec: Spec, state: RunState, mesh: Mesh | None) -> RunState:
    """For when environments begin new episodes, as those of a resumed run do."""
    if not isinstance(agent, FollowsEpisodes):
        return state
    if mesh:
        return data_parallel.end_episodes(agent, spec, state, mesh)
    return state.replace(agent=agent.end_episodes(state.agent))


def _learn_from(
    agent: AnyAgent, spec: Spec, state: RunState, rollout: Rollout, ended: Array, learns: bool, mesh: Mesh | None
) -> tuple[RunState, Row]:
    given = agent, spec, state, rollout, dict(zip(EPISODE_METRICS, ended, strict=True))
    return (
        data_parallel.learn_from(*given, learns=learns, mesh=mesh)
        if mesh
        else iteration.learn_from(*given, learns=learns)
    )


_weight_fault = jax.jit(iteration.weight_fault)

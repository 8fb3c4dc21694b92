"""One run on Python environments, from a Python loop round compiled calls."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import soundness
from jaxrl.core.arrays import strongly_typed
from jaxrl.core.counter import Counter
from jaxrl.core.protocols import Agent, Decision
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.host import collecting
from jaxrl.envs.host.env import HostEnv, opened, seeds_from
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.envs.playing import key_from
from jaxrl.training import iteration, loop
from jaxrl.training.compiling import donating
from jaxrl.training.drivers.base import Driver, SingleDriver
from jaxrl.training.faults import TrainingError
from jaxrl.training.iteration import EPISODE_METRICS, Row
from jaxrl.training.runs import Run
from jaxrl.training.state import RunState


@contextlib.contextmanager
def driving(runs: Sequence[Run], cohort: dict[int, Run]) -> Iterator[Driver]:
    (run,) = runs
    env: Any = run.plan.env
    agent, key = strongly_typed(run.agent), run.state.key if run.state else key_from(run.seed)
    seeds = seeds_from(key, env.num_envs)
    with opened(env, size=env.num_envs, seed=seeds[0]) as episodes:
        episodes.reset(seeds)
        if run.state:
            state, run.state = donating(_with_episodes_ended)(agent, run.state), None
            driver = _Host(state, agent, env, episodes)
        else:
            prefill = loop.recorded(agent, env, run.plan.prefill)
            driver = _Host(_initial(key, agent, env.spec, float(run.plan.steps), prefill), agent, env, episodes)
            driver.warm_up(loop.warmup_iterations(agent, env, run.plan.steps))
        yield driver


class _Host(SingleDriver):
    def __init__(self, state: RunState, agent: Agent, env: HostEnv, episodes: HostEpisodes) -> None:
        super().__init__(state)
        self._agent, self._env, self._episodes = agent, env, episodes
        self._rows: list[Row] = []

    def warm_up(self, iterations: int) -> None:
        for _ in range(iterations):
            self._iterate(learns=False)

    def advance(self, iterations: int) -> None:
        for _ in range(iterations):
            self._rows.append(self._iterate(learns=True))
        self._check_weights()

    def take_metrics(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        columns = rows[0].columns(np.array([row.values for row in rows])) if rows else {}
        return {name: values[None] for name, values in columns.items()}

    def _iterate(self, *, learns: bool) -> Row:
        agent, spec, state, begin = self._agent, self._env.spec, self._state, self._state.steps
        policy = _Collecting(agent=agent, spec=spec, learner=state.learner, learns=learns)
        actor = collecting.Actor(_collect_key(state.key), policy, state.collector.memory)
        try:
            rollout, ended = collecting.collect(self._episodes, actor, agent.rollout_length)
        except soundness.Unsound as error:
            self._check_weights()
            # A bad observation came from the step before, and the rest would have been the next one's.
            taken = actor.time + (not error.quantity.startswith("observation") or begin + actor.time == 0)
            raise TrainingError(error.quantity, begin + taken * spec.num_envs) from None
        self.is_sound, state = False, state.replace(collector=state.collector.replace(memory=actor.memory))
        self._state, row = donating(_absorb, "learns")(agent, spec, state, rollout, ended, learns)

        values = np.asarray(row.values)
        is_fine = np.isfinite(values[1:]) | [name in EPISODE_METRICS for name in row.metrics]
        if values[0] < agent.rollout_length * len(row.watched) or not is_fine.all():
            iteration.first_fault(self._state.fault, Counter.of(begin), row, row.values[None], 1).raise_if_found()
        self.is_sound = True
        return row

    def _check_weights(self) -> None:
        _weight_fault(self._agent, self._state.learner, self._state.fault, self._state.count).raise_if_found()


def _with_episodes_ended(agent: Any, state: RunState) -> RunState:
    """The environments of a resumed run begin new episodes."""
    return state.replace(agent=agent.end_episodes(state.agent)) if hasattr(agent, "end_episodes") else state


class _Collecting(Record):
    """The policy to collect with. It is built inside the compiled call, where that costs nothing."""

    agent: Agent
    spec: Spec = static()
    learner: Any
    learns: bool = static()

    def init_memory(self, key: Key, num_envs: int) -> PyTree:
        return self._policy().init_memory(key, num_envs)

    def act(self, key: Key, memory: PyTree, obs: PyTree, **context: Array | None) -> Decision:
        return self._policy().act(key, memory, obs, **context)

    def _policy(self) -> Any:
        return iteration.collecting_policy(self.agent, self.learner, self.spec, learns=self.learns)


@jax.jit
def _initial(key: Key, agent: Agent, spec: Spec, horizon: float, prefill: Rollout | None) -> RunState:
    return iteration.prefilled(agent, iteration.initial(key, agent, spec, horizon, lambda key: None), prefill)


def _absorb(
    agent: Agent, spec: Spec, state: RunState, rollout: Rollout, ended: Array, learns: bool
) -> tuple[RunState, Row]:
    return iteration.absorb(agent, spec, state, rollout, dict(zip(EPISODE_METRICS, ended, strict=True)), learns=learns)


_collect_key = jax.jit(iteration.collect_key)
_weight_fault = jax.jit(iteration.weight_fault)

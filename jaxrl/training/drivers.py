"""How `train` moves a run on: in compiled chunks for a JAX environment, or from Python round compiled calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.agents.policies import RandomPolicy
from jaxrl.core import checks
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
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import VectorEnv
from jaxrl.training import iteration, loop
from jaxrl.training.compiling import donating
from jaxrl.training.faults import TrainingError
from jaxrl.training.iteration import EPISODE_METRICS, Row
from jaxrl.training.state import RunState

# A chunk is long enough to hide Python's cost, and short enough for the bar and Ctrl-C to respond.
_CHUNK_ITERATIONS = 512
_CHUNK_STEPS = 2**17
_HOST_CHUNK_STEPS = 256


class Driver(Protocol):
    """Both methods raise `TrainingError`."""

    @property
    def chunk(self) -> int:
        """The most iterations for one `advance`."""

    def start(self, steps: int) -> RunState:
        """A run that has done its warm-up."""

    def advance(self, state: RunState, iterations: int) -> tuple[RunState, dict[str, np.ndarray]]:
        """As `run`, but the state that is passed in is used up."""


@contextlib.contextmanager
def driving(key: Key, agent: Agent, env: Env) -> Iterator[Driver]:
    if isinstance(env, VectorEnv):
        yield _Compiled(key, *strongly_typed((agent, env)))
        return
    seeds = seeds_from(key, env.num_envs)
    with opened(env, size=env.num_envs, seed=seeds[0]) as episodes:
        episodes.reset(seeds)
        yield _Host(key, strongly_typed(agent), env, episodes)


class _Compiled:
    def __init__(self, key: Key, agent: Agent, env: VectorEnv) -> None:
        self._key, self._agent, self._env = key, agent, env
        self.chunk = min(loop.iterations_for(agent, env, _CHUNK_STEPS), _CHUNK_ITERATIONS)

    def start(self, steps: int) -> RunState:
        state = loop.start(self._key, self._agent, self._env, steps=steps)
        state.fault.raise_if_found()
        return state

    def advance(self, state: RunState, iterations: int) -> tuple[RunState, dict[str, np.ndarray]]:
        state, metrics = donating(loop.advance, "rows")(self._agent, self._env, state, iterations, _CHUNK_ITERATIONS)
        state.fault.raise_if_found()
        return state, {name: np.asarray(values)[:iterations] for name, values in metrics.items()}


class _Host:
    def __init__(self, key: Key, agent: Agent, env: HostEnv, episodes: HostEpisodes) -> None:
        self._key, self._agent, self._env, self._episodes = key, agent, env, episodes
        self.chunk = loop.iterations_for(agent, env, _HOST_CHUNK_STEPS)

    def start(self, steps: int) -> RunState:
        state, memory_key = _initial(self._key, self._agent, self._env.spec, float(steps))
        for _ in range(loop.warmup_iterations(self._agent, self._env, steps)):
            state, _row = self._iterate(state, learns=False)
        memory = _fresh_memory(memory_key, self._agent, state.learner, self._env.num_envs)
        return state.replace(collector=state.collector.replace(memory=memory))

    def advance(self, state: RunState, iterations: int) -> tuple[RunState, dict[str, np.ndarray]]:
        rows = []
        for _ in range(iterations):
            state, row = self._iterate(state, learns=True)
            rows.append(row.values)
        _weight_fault(self._agent, state.learner, state.fault, state.count).raise_if_found()
        return state, row.columns(np.array(rows))  # type: ignore[return-value]

    def _iterate(self, state: RunState, *, learns: bool) -> tuple[RunState, Row]:
        agent, spec, begin = self._agent, self._env.spec, state.steps
        policy = _Collecting(agent=agent, spec=spec, learner=state.learner, learns=learns)
        actor = collecting.Actor(_collect_key(state.key), policy, state.collector.memory)
        try:
            rollout, ended = collecting.collect(self._episodes, actor, agent.rollout_length)
        except collecting.BadAction as error:
            raise self._cause(state, begin + error.time * spec.num_envs) from None
        state = state.replace(collector=state.collector.replace(memory=actor.memory))
        state, row = donating(_absorb, "learns")(agent, spec, state, rollout, ended, learns)

        values = np.asarray(row.values)
        is_sound = np.isfinite(values[1:]) | [name in EPISODE_METRICS for name in row.metrics]
        if values[0] < agent.rollout_length * len(row.watched) or not is_sound.all():
            iteration.first_fault(state.fault, Counter.of(begin), row, row.values[None], 1).raise_if_found()
        return state, row

    def _cause(self, state: RunState, step: int) -> TrainingError:
        """Why the action after this step is not finite."""
        for path, leaf in jax.tree.leaves_with_path(self._episodes.obs):
            if not np.isfinite(leaf).all():
                return TrainingError(checks.leaf_name("observation", path), step)
        _weight_fault(self._agent, state.learner, state.fault, state.count).raise_if_found()
        return TrainingError("action", step + self._env.num_envs)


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
        return self.agent.policy(self.learner, explore=True) if self.learns else RandomPolicy(spec=self.spec)


@jax.jit
def _initial(key: Key, agent: Agent, spec: Spec, horizon: float) -> tuple[RunState, Key]:
    return iteration.initial(key, agent, spec, horizon, lambda key: None)


def _absorb(
    agent: Agent, spec: Spec, state: RunState, rollout: Rollout, ended: Array, learns: bool
) -> tuple[RunState, Row]:
    return iteration.absorb(agent, spec, state, rollout, dict(zip(EPISODE_METRICS, ended, strict=True)), learns=learns)


_collect_key = jax.jit(iteration.collect_key)
_fresh_memory = jax.jit(iteration.fresh_memory, static_argnums=3)
_weight_fault = jax.jit(iteration.weight_fault)

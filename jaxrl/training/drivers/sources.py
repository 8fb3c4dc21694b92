"""Where a Python loop gets its rollouts: this process's Python environments, or `remote.pool`."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from jaxrl import parallel
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.host import acting, collecting
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.interfaces.protocols import AnyAgent, Decision, Policy
from jaxrl.interfaces.value_checks import InvalidValueError
from jaxrl.loop import iteration
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec


@dataclasses.dataclass(kw_only=True)
class Collected:
    """One iteration's experience.

    Attributes:
        ended: How many episodes ended, and their mean return and length.
        memory: The policy's, for the run's state.
        has_restarted: Some environments began anew, so the rollout does not follow the one before.
    """

    rollout: Rollout
    ended: np.ndarray
    memory: PyTree
    has_restarted: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class InvalidValueAt(Exception):
    """The policy could not act, after `time` steps of a rollout."""

    def __init__(self, quantity: str, time: int) -> None:
        self.quantity, self.time = quantity, time


class OutOfTime(Exception):
    """The run's time ended within a rollout, which is dropped."""


class Source(Protocol):
    def collect(self, state: RunState, learner: PyTree, *, learns: bool) -> Collected:
        """`learner` is the state's, on one device."""


class Local:
    def __init__(
        self,
        agent: AnyAgent,
        spec: Spec,
        episodes: HostEpisodes,
        is_out_of_time: Callable[[], bool],
        *,
        is_sharded: bool,
    ) -> None:
        self._agent, self._spec, self._episodes, self._is_sharded = agent, spec, episodes, is_sharded
        self._is_out_of_time, self.set_attributes = is_out_of_time, episodes.set_attributes
        self.instances = episodes.pool.instances
        self._run_key: Key | None = None
        self._keys: collections.deque[np.ndarray] = collections.deque()

    def collect(
        self, state: RunState, learner: PyTree, *, learns: bool, meanwhile: Callable[[], None] | None = None
    ) -> Collected:
        """`meanwhile` is called once the environments can play the rest of the rollout without the device."""
        if not self._keys:
            self._run_key, keys = _collect_keys(state.key if self._run_key is None else self._run_key)
            self._keys.extend(np.asarray(keys))
        key, memory = self._keys.popleft(), state.collector.memory
        if self._is_sharded:
            memory = jax.device_put(memory, parallel.home_device())
        policy: Policy = _Collecting(agent=self._agent, spec=self._spec, learner=learner, learns=learns)
        if (length := self._agent.rollout_length) >= acting.LONG_ROLLOUT:
            policy = _built(policy)
        actor = acting.actor_for(key, policy, memory, self._episodes, rollout_length=length)
        if meanwhile:
            actor.when_free(meanwhile, length)
        try:
            rollout, ended, totals = collecting.collect(self._episodes, actor, length, self._check_time)
        except InvalidValueError as error:
            raise InvalidValueAt(error.quantity, actor.time) from None
        return Collected(rollout=rollout, ended=ended, memory=jax.device_get(actor.memory), metrics=totals)

    def _check_time(self) -> None:
        if self._is_out_of_time():
            raise OutOfTime


class _Collecting(Record):
    """The policy to collect with. It is built inside the compiled call, where that costs nothing."""

    agent: AnyAgent
    spec: Spec = static()
    learner: PyTree
    learns: bool = static()

    def init_memory(self, key: Key, num_envs: int) -> PyTree:
        return self._policy().init_memory(key, num_envs)

    def act(self, key: Key, memory: PyTree, obs: PyTree, **context: Array | None) -> Decision:
        return self._policy().act(key, memory, obs, **context)

    def _policy(self) -> Policy:
        return iteration.collecting_policy(self.agent, self.learner, self.spec, learns=self.learns)


_built = jax.jit(_Collecting._policy)


@jax.jit
def _collect_keys(key: Key) -> tuple[Key, Array]:
    """The words of the keys that the next iterations collect with, so that none waits for the one before."""

    def step(key: Key, _: None) -> tuple[Key, Array]:
        return jax.random.split(key, 3)[0], jax.random.key_data(iteration.collect_key(key))

    return jax.lax.scan(step, jax.random.clone(key), length=256)

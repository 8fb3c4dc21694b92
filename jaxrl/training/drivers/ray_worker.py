"""What runs in a Ray actor: some of the environments, and a copy of the policy on the CPU."""

import contextlib
import dataclasses
import os
import sys
from typing import Any

import cloudpickle
import gymnasium
import jax
import numpy as np

from jaxrl.accel import precision as precisions
from jaxrl.core.types import PyTree
from jaxrl.envs import collecting
from jaxrl.envs.host import collecting as host_collecting, process_state
from jaxrl.envs.host.acting import actor_for
from jaxrl.envs.host.env import PythonEnv, opened, seeds_from
from jaxrl.envs.host.pickling import Codec
from jaxrl.interfaces.protocols import Policy
from jaxrl.interfaces.value_checks import InvalidValueError
from jaxrl.loop import iteration, state_shapes

_collect = jax.jit(collecting.collect, static_argnums=4)


@dataclasses.dataclass(frozen=True)
class Inherited:
    """What a worker takes over from the process in which this is made."""

    paths: list[str] = dataclasses.field(default_factory=lambda: sys.path)
    config: dict[str, object] = dataclasses.field(default_factory=process_state.jax_settings)
    registry: process_state.Registry = dataclasses.field(default_factory=lambda: process_state.Registry(Codec()))
    random_state: process_state.RandomState = dataclasses.field(default_factory=process_state.RandomState.current)
    precision: precisions.Precision | None = dataclasses.field(default_factory=precisions.chosen)


class Worker:
    """Nothing is set up until `open`, so that an error there reaches the learner as itself."""

    def open(self, inherited: Inherited, pickled: bytes, first: int, size: int, key_data: Any) -> None:
        """Begin episodes in the `size` instances from the `first` on."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        jax.config.update("jax_platforms", "cpu")  # Before any array is unpickled, which would start a backend.
        process_state.set_jax_settings(inherited.config)
        sys.path += [path for path in inherited.paths if path not in sys.path]
        agent, self._env = cloudpickle.loads(pickled)
        gymnasium.registry.update(inherited.registry.load(Codec()))
        inherited.random_state.branch((1, *key_data.tolist()))
        self._length, self._size, self._stack = agent.rollout_length, size, contextlib.ExitStack()
        self._stack.enter_context(precisions.applied(inherited.precision))
        self._key, reset_key, self._memory_key = jax.random.split(jax.random.wrap_key_data(key_data), 3)

        def policies() -> list[Policy]:
            learner = state_shapes.learner(agent, self._env.spec)
            return [iteration.collecting_policy(agent, learner, self._env.spec, learns=flag) for flag in (False, True)]

        self._structures = [jax.tree.structure(policy) for policy in jax.eval_shape(policies)]
        self._memory: PyTree = None
        self._calls = 0
        if not isinstance(self._env, PythonEnv):
            self._env = self._env.resized(size)
            self._episodes = jax.jit(self._env.reset)(reset_key)
            return
        seeds = seeds_from(reset_key, size)
        self._episodes = self._stack.enter_context(opened(self._env, size=size, seed=seeds[0], first=first))
        if self._episodes.size != size:
            raise ValueError(
                "a factory of vector environments cannot be shared among workers; give one of single ones."
            )
        self._episodes.reset(seeds)

    def collect(self, leaves: list[np.ndarray], exploring: list[np.ndarray] | None, learns: bool) -> Any:
        """A rollout, its episodes' statistics and the totals of their `info`; or what was invalid and when.

        Args:
            exploring: The exploring policy's leaves, at the first call, for its first memory.
        """
        structures: Any = self._structures
        if exploring is not None:
            self._memory = structures[True].unflatten(exploring).init_memory(self._memory_key, self._size)
        policy, key = structures[learns].unflatten(jax.device_put(leaves)), jax.random.fold_in(self._key, self._calls)
        self._calls += 1
        if not isinstance(self._env, PythonEnv):
            begin = collecting.Collector(episodes=self._episodes, memory=self._memory)
            end, rollout, metrics = _collect(key, self._env, policy, begin, self._length)
            self._episodes, self._memory = end.episodes, end.memory
            ended = np.array([metrics.pop(name) for name in iteration.EPISODE_METRICS])
            return jax.device_get(rollout), ended, {name: float(total) for name, total in metrics.items()}
        actor = actor_for(key, policy, self._memory, self._episodes, rollout_length=self._length)
        try:
            collected = host_collecting.collect(self._episodes, actor, self._length)
        except InvalidValueError as error:
            return error, actor.time, {}
        self._memory = actor.memory
        return collected

    def close(self) -> None:
        self._stack.close()

"""Exploring by noise on the weights (Plappert et al., 2018), for DQN, DDPG and TD3."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxrl import exploration, parallel
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.arrays import select
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.interfaces.protocols import Decision, Policy
from jaxrl.network_state import is_state
from jaxrl.spaces import Spec

# A scale that has underflowed could never grow again, and one whose threshold is out of reach would grow for ever.
_SCALES = (1e-6, 1e2)


class Memory(Record):
    """Each instance keeps the seed of its episode's noise, which is far smaller than the noise."""

    seeds: Array
    inner: PyTree


class PerturbedPolicy(Record):
    """A greedy policy whose weights get new noise at the start of each episode."""

    greedy: NetworkPolicy
    scale: Array

    @property
    def spec(self) -> Spec:
        return self.greedy.spec

    def init_memory(self, key: Key, num_envs: int) -> Memory:
        return Memory(seeds=_seeds(key, num_envs), inner=self.greedy.init_memory(key, num_envs))

    def act(
        self, key: Key, memory: Memory, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        if not isinstance(memory, Memory):
            raise TypeError("memory must come from policy.init_memory(key, num_envs), or from the last decision.")

        def act_alone(seed: Array, *example: PyTree) -> Decision:
            params = self._perturbed(jax.random.key(seed))
            inner, obs, first, last_reward = jax.tree.map(lambda x: x[None], example)
            decision = self.greedy.replace(params=params).act(key, inner, obs, first=first, last_reward=last_reward)
            return jax.tree.map(lambda x: x[0], decision)

        seeds = memory.seeds if first is None else select(first, _seeds(key, len(memory.seeds)), memory.seeds)
        decision = jax.vmap(act_alone)(seeds, memory.inner, obs, first, last_reward)
        return decision.replace(memory=Memory(seeds=seeds, inner=decision.memory))

    def at_random(self) -> "_AtRandom":
        return _AtRandom(policy=self.greedy.at_random())

    def adapt_scale(self, key: Key, distance_to: Callable[[PyTree], Array], threshold: Scalar) -> tuple[Array, Metrics]:
        """The next scale, given how far noisy weights move the policy, and how far they should."""
        distance, threshold = distance_to(self._perturbed(key)), parallel.mean(jnp.float32(threshold))
        scale = exploration.parameter_noise_scale(self.scale, distance=distance, threshold=threshold)
        scale = jnp.clip(scale, *_SCALES)
        return scale, {"noise_scale": scale, "noise_distance": distance, "noise_threshold": threshold}

    @staticmethod
    def check_threshold(name: str, value: object) -> None:
        """For the setting that the threshold comes from."""
        if value is None or (isinstance(value, float) and value == 0):
            raise ValueError(f"parameter_noise takes its threshold from {name}, which must be above 0, but is {value}.")

    def _perturbed(self, key: Key) -> PyTree:
        params = self.greedy.params
        layers = jax.tree.map(lambda part: None if _is_spared(part) else part, params, is_leaf=_is_spared)
        noisy = exploration.perturb_weights(key, layers, scale=self.scale)
        return jax.tree.map(lambda old, new: old if new is None else new, params, noisy, is_leaf=_is_spared)


class _AtRandom(Record):
    policy: Policy

    def act(self, key: Key, memory: Memory, obs: PyTree, **context: Array | None) -> Decision:
        decision = self.policy.act(key, memory.inner, obs, **context)
        return decision.replace(memory=memory.replace(inner=decision.memory))


def _is_spared(part: PyTree) -> bool:
    """A network's state, or a layer without a matrix, which is how a norm is known in any library."""
    return is_state(part) or (isinstance(part, Mapping) and all(leaf.ndim < 2 for leaf in jax.tree.leaves(part)))


def _seeds(key: Key, count: int) -> Array:
    return jax.random.bits(key, (count,), jnp.uint32)


def unwrapped(memory: PyTree) -> PyTree:
    """The memory of the policy itself."""
    return memory.inner if isinstance(memory, Memory) else memory

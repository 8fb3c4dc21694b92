"""Exploring with noisy layers."""

import jax

from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.interfaces.protocols import Decision, Policy
from jaxrl.networks import noisy
from jaxrl.spaces import Spec


class NoisyPolicy(Record):
    """A policy whose `params` have noisy layers. All environments share a draw, which is new at each step."""

    policy: NetworkPolicy

    @property
    def spec(self) -> Spec:
        return self.policy.spec

    def init_memory(self, key: Key, num_envs: int) -> PyTree:
        return self.policy.init_memory(key, num_envs)

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        noise_key, key = jax.random.split(key)
        drawn = self.policy.replace(params=noisy.sample(noise_key, self.policy.params))
        return drawn.act(key, memory, obs, first=first, last_reward=last_reward)

    def at_random(self) -> Policy:
        return self.policy.at_random()

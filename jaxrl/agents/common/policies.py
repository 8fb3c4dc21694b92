"""Policies: a network, and a rule that turns its output into an action."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import exploration, normalize
from jaxrl.agents.common import network_factory
from jaxrl.agents.common.normalizers import standardized
from jaxrl.core import actions, host_arrays, modes, spaces, value_checks
from jaxrl.core.protocols import Decision
from jaxrl.core.random_policy import RandomPolicy
from jaxrl.core.record import Record, static
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree, Scalar
from jaxrl.networks.model import Model


class Rule(Record):
    """Chooses an action, in network units, from a network's output."""

    def init(self, spec: Spec, num_envs: int) -> PyTree:
        return None

    def choose(self, key: Key, memory: PyTree, output: Any, first: Array | None) -> Decision:
        return Decision(action=self.greedy(output))

    def greedy(self, output: Any) -> PyTree:
        raise NotImplementedError


class Mode(Rule):
    """The output is a distribution; take its greedy action."""

    def greedy(self, output: Any) -> PyTree:
        return output.mode()


class Sample(Mode):
    """The output is a distribution; draw from it."""

    def choose(self, key: Key, memory: None, output: Any, first: Array | None) -> Decision:
        sample, log_prob = output.sample_and_log_prob(key)
        return Decision(action=sample, extras={"sample": sample, "log_prob": log_prob, "distribution": output})


class Argmax(Rule):
    """The output is Q-values, -inf for actions that are not allowed; take the best action."""

    def greedy(self, output: Array) -> Array:
        return output.argmax(-1)


class EpsilonGreedy(Argmax):
    epsilon: Scalar
    masked: bool = static()

    def choose(self, key: Key, memory: None, output: Array, first: Array | None) -> Decision:
        mask = output != -jnp.inf if self.masked else None
        return Decision(action=exploration.epsilon_greedy(key, q_values=output, epsilon=self.epsilon, mask=mask))


class Direct(Rule):
    """The output is the action."""

    def greedy(self, output: Array) -> Array:
        return output


class Noisy(Direct):
    noise: exploration.Noise
    progress: Scalar

    def init(self, spec: Spec, num_envs: int) -> PyTree:
        return self.noise.init((num_envs, actions.size(spec.action_space)))

    def choose(self, key: Key, memory: PyTree, output: Array, first: Array | None) -> Decision:
        memory, action = self.noise.perturb(key, memory, output, first=first, progress=self.progress)
        return Decision(action=action, memory=memory)


class NetworkPolicy(Record):
    """The policy of most agents: weights, observation statistics and action scaling."""

    model: Model = static()
    params: PyTree
    obs_stats: normalize.Stats | None
    rule: Rule

    @property
    def spec(self) -> Spec:
        return self.model.spec

    def init_memory(self, key: Key, num_envs: int) -> PyTree:
        """What `act` carries from step to step; `None` if nothing."""
        return self.rule.init(self.spec, num_envs)

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        """Act on a batch of observations. The memory starts afresh where `first` is true."""
        return self._decide(key, memory, obs, self.output(obs), first)

    def output(self, obs: PyTree) -> Any:
        """What the rule chooses from, for a policy without memory."""
        obs = seen_by(self.model, self.obs_stats, obs)
        return self._masked(obs, self.model.run(self.params, obs))

    def at_random(self) -> Any:
        """The policy of the warm-up. It takes and gives this one's memory."""
        return RandomPolicy(spec=self.spec)

    @modes.on_host()
    def __call__(self, obs: PyTree) -> PyTree:
        """The greedy action for one observation or a batch, in the environment's units; as NumPy outside `jit`."""
        if self._has_memory():
            raise TypeError("this policy has memory; use memory = policy.init_memory(key, num_envs) and policy.act.")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(obs)):
            return self._greedy(self.model.conform(obs)[0])[0]
        obs = host_arrays.observations(self.spec.observation_space, spaces.without(obs, self.model.withheld))
        action, flags = self._greedy(obs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(action)):
            return action
        # An argmax would turn a NaN into the first action.
        if raised := [name for name, flag in flags.items() if flag]:
            raise value_checks.InvalidValueError(raised[0])
        return jax.tree.map(lambda x: np.array(x)[()], action)

    @jax.jit
    def _greedy(self, obs: PyTree) -> tuple[PyTree, dict[str, Array]]:
        output = self.output(obs)
        flags = OrderedDict(
            (name, flag.any()) for name, flag in value_checks.of_observations(self.spec, obs, 0, acted_on=True)
        )
        flags["the network's output"] = jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(output)]).any()
        return actions.to_env(self.spec.action_space, self.rule.greedy(output)), flags

    def _decide(
        self, key: Key, memory: PyTree, obs: PyTree, output: Any, first: Array | None, *, at_random: bool = False
    ) -> Decision:
        if at_random:
            return RandomPolicy(spec=self.spec).act(key, memory, obs)
        decision = self.rule.choose(key, memory, output, first)
        return decision.replace(action=actions.to_env(self.spec.action_space, decision.action))

    def _has_memory(self) -> bool:
        return bool(jax.tree.leaves(self.rule.init(self.spec, 1)))

    def _masked(self, obs: PyTree, output: Any) -> Any:
        # With several heads on one torso, the policy's is the first.
        return network_factory.masked(self.spec, obs, output[0] if isinstance(output, tuple) else output)


def seen_by(model: Model, stats: normalize.Stats | None, obs: PyTree) -> PyTree:
    """The part of the observations that a model takes, standardised."""
    if stats is not None:
        mean, variance = (spaces.without(moment, model.withheld) for moment in (stats.mean, stats.variance))
        stats = stats.replace(mean=mean, variance=variance)
    return standardized(stats, model.conform(obs)[0])

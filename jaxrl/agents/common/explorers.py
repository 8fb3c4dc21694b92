"""How agents with a greedy policy explore: by epsilon or action noise, or by noise on their weights."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp

from jaxrl import exploration, parallel, spaces
from jaxrl.agents import rules
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.learner import Learner
from jaxrl.agents.common.noisy_policy import NoisyPolicy
from jaxrl.agents.common.parameter_noise import PerturbedPolicy
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.distributions import Categorical
from jaxrl.schedules import value_at
from jaxrl.types import Array, Key, Metrics, PyTree, Scalar, Scheduled


class ExploringLearner(Learner):
    """A learner with what an explorer keeps: the latest update's progress, and the scale of any parameter noise."""

    progress: Array
    noise_scale: Array | None


_LearnerT = TypeVar("_LearnerT", bound=ExploringLearner)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Explorer:
    parameter_noise: Scalar | None

    def init(self) -> dict[str, PyTree]:
        """The fields of a new `ExploringLearner`."""
        scale = None if self.parameter_noise is None else jnp.float32(self.parameter_noise)
        return {"progress": jnp.float32(0), "noise_scale": scale}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonExplorer(_Explorer):
    """Epsilon-greedy actions, with or without noisy layers; or parameter noise that reaches as far as epsilon would."""

    epsilon: Scheduled
    noisy_layers: Scalar | None = None

    def __post_init__(self) -> None:
        if self.parameter_noise is not None:
            if self.noisy_layers is not None:
                raise ValueError("parameter_noise and noisy_layers both explore by noise on the weights; choose one.")
            PerturbedPolicy.check_threshold("epsilon", self.epsilon)

    def policy(self, learner: ExploringLearner, greedy: NetworkPolicy) -> NetworkPolicy | PerturbedPolicy | NoisyPolicy:
        """The policy to collect with."""
        if learner.noise_scale is not None:
            return PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)
        policy = greedy.replace(
            rule=rules.EpsilonGreedy(epsilon=value_at(self.epsilon, learner.progress), spec=learner.spec)
        )
        return policy if self.noisy_layers is None else NoisyPolicy(policy=policy)

    def update(
        self,
        key: Key,
        learner: _LearnerT,
        greedy: NetworkPolicy,
        q_of: Callable[[PyTree], Array],
        batch: Batch,
        progress: Scalar,
    ) -> tuple[_LearnerT, Metrics]:
        """Follow the progress, and adapt any parameter noise. `q_of(params)` gives Q-values on the batch."""
        epsilon = value_at(self.epsilon, progress)
        learner, metrics = learner.replace(progress=jnp.float32(progress)), {"epsilon": jnp.float32(epsilon)}
        if learner.noise_scale is None:
            return learner, metrics
        allowed = spaces.allowed(learner.spec, batch.obs)

        def distance_to(params: PyTree) -> Array:
            pi, perturbed = (Categorical(logits=q_of(each), mask=allowed) for each in (greedy.params, params))
            return parallel.mean(batch.mean(pi.kl(perturbed)))

        choices = (
            jnp.full(batch.rewards.shape, spaces.action_size(learner.spec)) if allowed is None else allowed.sum(-1)
        )
        threshold = batch.mean(exploration.epsilon_greedy_kl(epsilon=epsilon, num_actions=choices))
        scale, adapted = PerturbedPolicy(greedy=greedy, scale=learner.noise_scale).adapt_scale(
            key, distance_to, threshold
        )
        return learner.replace(noise_scale=scale), metrics | adapted


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActionNoiseExplorer(_Explorer):
    """Noise on continuous actions; or parameter noise that moves them as far as that would."""

    noise: exploration.Noise

    def __post_init__(self) -> None:
        if self.parameter_noise is not None:
            PerturbedPolicy.check_threshold("noise.scale", self._scale)

    def policy(self, learner: ExploringLearner, greedy: NetworkPolicy) -> NetworkPolicy | PerturbedPolicy:
        """The policy to collect with."""
        if learner.noise_scale is not None:
            return PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)
        return greedy.replace(rule=rules.Noisy(noise=self.noise, progress=learner.progress))

    def update(
        self, key: Key, learner: _LearnerT, greedy: NetworkPolicy, batch: Batch, progress: Scalar
    ) -> tuple[_LearnerT, Metrics]:
        """Follow the progress, and adapt any parameter noise."""
        learner = learner.replace(progress=jnp.float32(progress))
        if learner.noise_scale is None or self._scale is None:
            return learner, {}

        def distance_to(params: PyTree) -> Array:
            squares = jnp.square(greedy.model.run(params, batch.inputs) - greedy.model.run(greedy.params, batch.inputs))
            return jnp.sqrt(parallel.mean(batch.mean(squares.mean(-1))))

        policy = PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)
        scale, metrics = policy.adapt_scale(key, distance_to, value_at(self._scale, progress))
        return learner.replace(noise_scale=scale), metrics

    @property
    def _scale(self) -> Scheduled | None:
        """A user's own noise may have none."""
        return getattr(self.noise, "scale", None)

"""Behaviour cloning."""

import jax.numpy as jnp
import optax

from jaxrl import spaces
from jaxrl.agents import rules
from jaxrl.agents.common.base import BaseAgent
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.learner import Learner
from jaxrl.agents.common.outputs import ExtraLoss, UpdateOutput, merge_metrics
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import TrainState
from jaxrl.agents.settings.hyperparameters import standard
from jaxrl.distributions import Distribution
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.replay import Transitions
from jaxrl.spaces import Spec
from jaxrl.types import (
    Activation,
    Array,
    Key,
    LearningRate,
    Metrics,
    Module,
    OptimizerFactory,
    PyTree,
    Scalar,
    Steps,
)


class BCLearner(Learner):
    actor: TrainState


class BC(BaseAgent[BCLearner]):
    """Behaviour cloning: maximum likelihood of the recorded actions, for any action space. It needs no rewards.

    References:
        Pomerleau, ALVINN: An Autonomous Land Vehicle in a Neural Network, 1988.
        https://papers.nips.cc/paper/95-alvinn-an-autonomous-land-vehicle-in-a-neural-network
    """

    learning_rate: LearningRate = standard(1e-3)
    batch_size: int = standard(256)

    hidden: tuple[int, ...] = standard((64, 64))
    activation: Activation = standard("tanh")
    network: Module | None = standard(None)
    scale_bytes: bool = standard(True)
    sets: tuple[str, ...] = standard(())
    choose_from: str | None = standard(None)
    critic_only: tuple[str, ...] = standard(())
    optimizer: OptimizerFactory = standard(optax.adam)
    max_grad_norm: Scalar | None = standard(None)
    normalize_observations: bool = standard(True)
    normalize_integers: bool = standard(True)
    scale_free: bool = standard(True)
    extra_loss: ExtraLoss | None = standard(None)

    def init_learner(self, key: Key, spec: Spec) -> BCLearner:
        """The weights, the optimiser and the normalisers."""
        self.check_spec(spec)
        actor = TrainState.init(self._actor(spec).init_params(key), self.make_optimizer())
        return BCLearner(spec=spec, actor=actor, normalizers=self.make_normalizers(spec))

    def policy(self, learner: BCLearner, *, explore: bool) -> NetworkPolicy:
        """Samples the actor's distribution, or takes its mode."""
        rule = rules.Sample() if explore else rules.Mode()
        return self.make_policy(learner, rule, (self._actor(learner.spec), learner.actor.params))

    def make_batch(self, steps: Steps) -> Transitions:
        """What `update` takes, from `dataset.flatten()`. Take any rows of it as a minibatch."""
        zeros = jnp.zeros(len(steps), jnp.float32)
        return Transitions(
            obs=steps.obs, actions=steps.actions, rewards=zeros, discounts=zeros, next_obs=steps.next_obs
        )

    def update(
        self, key: Key, learner: BCLearner, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[BCLearner, UpdateOutput]:
        """One gradient step."""
        batch = Batch.of(learner, batch)

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Metrics]]:
            distribution = self._distribution(learner.spec, params, batch.obs)
            log_probs = distribution.log_prob(batch.actions)
            term, extra = self.extra_term("actor", params, batch, distribution=distribution, log_probs=log_probs)
            return batch.weighted_mean(-log_probs) + term, (distribution.entropy().mean(), extra)

        actor, step = learner.actor.minimize(loss, self.make_optimizer(), progress=progress, key=key)
        metrics = {"actor_loss": step.loss, "entropy": step.aux[0], "actor_grad_norm": step.grad_norm}
        return learner.replace(actor=actor), UpdateOutput(metrics=merge_metrics(metrics, actor=step.aux[1]))

    def _distribution(self, spec: Spec, params: PyTree, obs: PyTree) -> Distribution:
        return spaces.masked(spec, obs, self._actor(spec).run(params, obs))

    def _actor(self, spec: Spec) -> Model:
        return self.make_model(spec, heads.ActionDistribution(spec=spec), part="actor", orthogonal=True)

"""Behaviour cloning."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents import support
from jaxrl.agents.common import actor_critic, batches, hyperparameters, network_factory
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.policies import Mode, NetworkPolicy, Sample
from jaxrl.agents.common.train_state import ExtraLoss, TrainState, UpdateOutput, extra_term, with_extra_metrics
from jaxrl.core.record import Record, static
from jaxrl.core.spaces import Spec
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import Activation, Module
from jaxrl.replay import Transitions
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    actor: TrainState
    normalizers: Normalizers
    critic: TrainState | None = None
    mean_square: Array | None = None  # Of the advantages: c^2.
    batches_seen: Array | None = None


class BC(Record):
    """Behaviour cloning, for any action space. It needs no rewards."""

    learning_rate: Scheduled = 1e-3
    batch_size: int = static(default=256)

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="tanh")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=True)
    extra_loss: ExtraLoss | None = static(default=None)

    init = actor_critic.init

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimiser and the normalisers."""
        support.check(self, spec)
        actor = TrainState.init(self._actor(spec).init_params(key), self.optimizer, self.learning_rate)
        return Learner(spec=spec, actor=actor, normalizers=Normalizers.init(self, spec))

    def policy(self, learner: Learner, *, explore: bool) -> NetworkPolicy:
        """Draws from the actor's distribution, or takes its greedy action."""
        fields = {"params": learner.actor.params, "obs_stats": learner.normalizers.obs_stats}
        return NetworkPolicy(model=self._actor(learner.spec), rule=Sample() if explore else Mode(), **fields)

    def make_batch(self, steps: Steps) -> Transitions:
        """What `update` takes, from `dataset.flatten()`. Take any rows of it as a minibatch."""
        zeros = jnp.zeros(len(steps), jnp.float32)
        return Transitions(
            obs=steps.obs, actions=steps.actions, rewards=zeros, discounts=zeros, next_obs=steps.next_obs
        )

    def update(
        self, key: Key, learner: Learner, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step."""
        learner, metrics, extra = self._update_actor(
            learner, batches.prepare(self, learner, batch), progress, jnp.negative
        )
        return learner, UpdateOutput(metrics=with_extra_metrics(metrics, actor=extra))

    def _update_actor(
        self, learner: Learner, batch: Batch, progress: Scalar, loss_of: Any
    ) -> tuple[Learner, Metrics, Metrics]:
        def objective(params: PyTree) -> tuple[Array, tuple[Metrics, Metrics]]:
            distribution = network_factory.masked(
                learner.spec, batch.obs, self._actor(learner.spec).run(params, batch.obs)
            )
            log_probs = distribution.log_prob(batch.actions)
            term, extra = extra_term(self, "actor", params, batch, distribution=distribution, log_probs=log_probs)
            loss = batch.weighted_mean(loss_of(log_probs)) + term
            return loss, ({"actor_loss": loss, "entropy": distribution.entropy().mean()}, extra)

        grads, (metrics, extra) = jax.grad(objective, has_aux=True)(learner.actor.params)
        actor, norm = learner.actor.step(
            grads, self.optimizer, value_at(self.learning_rate, progress), self.max_grad_norm
        )
        return learner.replace(actor=actor), metrics | {"actor_grad_norm": norm}, extra

    def _actor(self, spec: Spec) -> Model:
        head = heads.ActionDistribution(spec=spec)
        return network_factory.build(self, spec, head, part="actor", orthogonal=True, withheld=self.critic_only)

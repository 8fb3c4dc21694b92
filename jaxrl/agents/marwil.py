"""Agents that learn from recorded episodes only: behaviour cloning, and MARWIL, which weights it by advantages."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, normalize, returns
from jaxrl.agents import batches, models, settings, support
from jaxrl.agents.batches import Batch
from jaxrl.agents.normalizers import Normalizers
from jaxrl.agents.policies import Draw, Mode, NetworkPolicy
from jaxrl.agents.updating import ExtraLoss, Trainable, UpdateOutput, extra_term, with_extra_metrics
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
    actor: Trainable
    normalizers: Normalizers
    critic: Trainable | None = None
    mean_square: Array | None = None  # Of the advantages: c^2.
    batches_seen: Array | None = None


class State(Record):
    learner: Learner


class BC(Record):
    """Behaviour cloning, for any action space. It needs no rewards."""

    learning_rate: Scheduled = 1e-3
    batch_size: int = static(default=256)

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="tanh")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: settings.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=True)
    extra_loss: ExtraLoss | None = static(default=None)

    def __post_init__(self) -> None:
        settings.check(self)

    def init(self, key: Key, spec: Spec) -> State:
        """A new learner; the data are kept elsewhere."""
        return State(learner=self.init_learner(key, spec))

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimiser and the normalisers."""
        support.check(self, spec)
        actor = Trainable.init(self._actor(spec).init_params(key), self.optimizer)
        return Learner(spec=spec, actor=actor, normalizers=Normalizers.init(self, spec))

    def policy(self, learner: Learner, *, explore: bool) -> NetworkPolicy:
        """Draws from the actor's distribution, or takes its greedy action."""
        fields = {"params": learner.actor.params, "obs_stats": learner.normalizers.obs_stats}
        return NetworkPolicy(model=self._actor(learner.spec), rule=Draw() if explore else Mode(), **fields)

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
            distribution = models.masked(learner.spec, batch.obs, self._actor(learner.spec).run(params, batch.obs))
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
        return models.build(self, spec, head, part="actor", orthogonal=True, withheld=self.critic_only)


class MARWIL(BC):
    """MARWIL (Wang et al., 2018): cloning in which an action counts exp(beta A / c), with A its return less V."""

    beta: Scheduled = 1.0
    gamma: Scalar = 0.99
    max_weight: Scalar = 20.0
    scale_rate: Scalar = 0.01
    normalize_rewards: bool = static(default=False)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimisers and the normalisers."""
        actor_key, critic_key = jax.random.split(key)
        critic = Trainable.init(self._critic(spec).init_params(critic_key), self.optimizer)
        learner = super().init_learner(actor_key, spec)
        return learner.replace(critic=critic, mean_square=jnp.float32(0), batches_seen=jnp.float32(0))

    def value(self, learner: Any, obs: PyTree) -> Array:
        """The critic's prediction of the recorded behaviour's return."""
        return self._critic(learner.spec).run(learner.critic.params, learner.normalizers.obs(obs))

    def make_batch(self, steps: Steps) -> Transitions:
        """A transition from each step of `dataset.flatten()` to its episode's end. Take any rows as a minibatch."""
        if steps.rewards is None:
            raise ValueError("MARWIL needs rewards, and these episodes have none; use BC.")
        time, ends = jnp.arange(len(steps)), {"terminated": steps.terminated, "truncated": steps.truncated}
        last = jax.lax.cummin(jnp.where(steps.terminated | steps.truncated, time, len(steps) - 1), reverse=True)
        return Transitions(
            obs=steps.obs,
            actions=steps.actions,
            rewards=returns.discounted(rewards=steps.rewards, gamma=self.gamma, **ends),
            discounts=jnp.where(jnp.asarray(steps.terminated)[last], 0.0, self.gamma ** (last - time + 1.0)),
            next_obs=jax.tree.map(lambda leaf: jnp.asarray(leaf)[last], steps.next_obs),
        )

    def update(
        self, key: Key, learner: Any, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step each of the critic and the actor."""
        critic, given, batch = self._critic(learner.spec), batch, batches.prepare(self, learner, batch)
        if self.normalize_rewards:  # The usual clip suits one reward, but would level whole returns.
            batch = batch.replace(
                rewards=normalize.scale(learner.normalizers.return_stats, jnp.asarray(given.rewards), clip=None)
            )
        targets = batch.rewards + batch.discounts * critic.run(learner.critic.params, batch.next_obs)

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Metrics]]:
            values = critic.run(params, batch.obs)
            term, extra = extra_term(self, "critic", params, batch, values=values)
            return batch.weighted_mean(losses.marwil_value(values=values, returns=targets)) + term, (values, extra)

        (loss, (values, critic_extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critic.params)
        trained, norm = learner.critic.step(
            grads, self.optimizer, value_at(self.learning_rate, progress), self.max_grad_norm
        )

        # A plain mean at first, so that c starts from the data.
        advantages, seen = targets - values, learner.batches_seen + 1
        square = learner.mean_square + jnp.maximum(self.scale_rate, 1 / seen) * (
            jnp.square(advantages).mean() - learner.mean_square
        )
        scale, beta = jnp.sqrt(square) + 1e-8, value_at(self.beta, progress)

        def weighted(log_probs: Array) -> Array:
            return losses.marwil_policy(
                log_probs=log_probs, advantages=advantages, beta=beta, scale=scale, max_weight=self.max_weight
            )

        learner = learner.replace(critic=trained, mean_square=square, batches_seen=seen)
        learner, metrics, actor_extra = self._update_actor(learner, batch, progress, weighted)
        metrics |= {"critic_loss": loss, "critic_grad_norm": norm, "advantage_scale": scale}
        return learner, UpdateOutput(metrics=with_extra_metrics(metrics, actor=actor_extra, critic=critic_extra))

    def _critic(self, spec: Spec) -> Model:
        return models.build(self, spec, heads.Value(gain=1.0), part="critic", orthogonal=True)

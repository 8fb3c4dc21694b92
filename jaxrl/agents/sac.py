"""Soft actor-critic."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete

from jaxrl import losses, targets
from jaxrl.agents import support
from jaxrl.agents.common import batches, hyperparameters, network_factory, off_policy, recurrent
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.policies import Mode, NetworkPolicy, Sample
from jaxrl.agents.common.train_state import (
    ExtraLoss,
    TrainState,
    UpdateOutput,
    copy,
    extra_term,
    tick,
    with_extra_metrics,
)
from jaxrl.core import actions, masks, shards
from jaxrl.core.arrays import pick
from jaxrl.core.record import Record, static
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import Activation, Module
from jaxrl.replay import Sequences, Transitions
from jaxrl.replay.samplers import Sampler, Uniform
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    actor: TrainState
    critics: TrainState
    log_alpha: TrainState
    target: PyTree
    normalizers: Normalizers
    target_phase: Array


class SAC(Record):
    """SAC (Haarnoja et al., 2018), for a bounded `Box` or for `Discrete` actions (Christodoulou, 2019).

    Where it draws one continuous action, it takes the exact expectation over discrete ones.
    `jaxrl train sac --help` explains each setting.
    """

    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None
    gamma: Scalar = 0.99
    critics: int = static(default=2)
    alpha: Scalar = 0.1
    learn_alpha: bool = static(default=True)
    target_entropy: Scalar | None = None

    rollout_length: int = static(default=1)
    updates: int = static(default=1)
    batch_size: int = static(default=256)
    buffer_size: int = static(default=1_000_000)
    warmup_steps: int = static(default=1_000)
    n_step: int = static(default=1)
    sampler: Sampler = Uniform()
    tau: Scalar = 0.005
    target_period: int = 1
    huber_delta: Scalar | None = None

    memory: hyperparameters.Cell | None = static(default=None)
    memory_size: int = static(default=64)
    feed_action: bool = static(default=False)
    feed_reward: bool = static(default=False)
    sequence_length: int = static(default=16)
    burn_in: int = static(default=4)

    hidden: tuple[int, ...] = static(default=(256, 256))
    activation: Activation = static(default="relu")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    init = off_policy.init
    store = off_policy.store
    learn = off_policy.learn
    end_episodes = off_policy.end_episodes
    for_replay = off_policy.for_replay
    sample_batch = off_policy.sample_batch
    _per_device = off_policy.per_device
    allows_policy_lag = True

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the critics' targets, the temperature, the optimisers and the normalisers."""
        support.check(self, spec)
        actor_key, critic_key = jax.random.split(key)
        size = None if _is_discrete(spec) else actions.size(spec.action_space)
        critics = network_factory.init_critics(critic_key, self._critic(spec), self.critics, action_size=size)
        return Learner(
            spec=spec,
            actor=TrainState.init(
                self._actor(spec).init_params(actor_key), self.optimizer, off_policy.actor_learning_rate(self)
            ),
            critics=TrainState.init(critics, self.optimizer, self.learning_rate),
            # Always Adam: the user's optimiser might decay the temperature as if it were a weight.
            log_alpha=TrainState.init(jnp.log(jnp.float32(self.alpha)), optax.adam, self.learning_rate),
            target=copy(critics),
            normalizers=Normalizers.init(self, spec),
            target_phase=jnp.int32(0),
        )

    def policy(self, learner: Learner, *, explore: bool) -> NetworkPolicy:
        """Draws from the actor's distribution, or takes its greedy action."""
        actor = self._actor(learner.spec), learner.actor.params
        if not explore:
            return recurrent.policy(self, learner, Mode(), actor)
        return recurrent.policy(self, learner, Sample(), actor, (self._critic(learner.spec), learner.critics.params))

    def value(self, learner: Learner, obs: PyTree) -> Array:
        """The least of the critics' values of the greedy action, with the entropy bonus of later steps.

        With memory, pass a `Rollout`.
        """
        (obs, inputs), critic = recurrent.inputs_of(self, learner, obs), self._critic(learner.spec)
        action = self._distribution(learner.spec, learner.actor.params, obs, inputs).mode()
        if _is_discrete(learner.spec):
            return pick(network_factory.run_critics(critic, learner.critics.params, inputs).min(0), action)
        return network_factory.run_critics(critic, learner.critics.params, inputs, action).min(0)

    def update(
        self, key: Key, learner: Learner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step each of the critics, the actor and the temperature, and a target sync if one is due."""
        critic_key, actor_key = jax.random.split(key)
        batch = batches.prepare(self, learner, batch)
        learner, td_error, critic_metrics, critic_extra = self._update_critics(critic_key, learner, batch, progress)
        learner, actor_metrics, actor_extra = self._update_actor(actor_key, learner, batch, progress)

        phase = tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=learner.critics.params, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        metrics = with_extra_metrics(critic_metrics | actor_metrics, actor=actor_extra, critic=critic_extra)
        output = UpdateOutput(metrics=metrics, priorities=batch.priorities(td_error))
        return learner.replace(target=target, target_phase=phase), output

    def _update_critics(
        self, key: Key, learner: Learner, batch: Batch, progress: Scalar
    ) -> tuple[Learner, Array, Metrics, Metrics]:
        discrete = _is_discrete(learner.spec)
        following = self._sample_action_and_q(
            key, learner.spec, learner.actor.params, learner.target, batch.next_obs, batch.next_inputs
        )
        backup: dict[str, Any] = {
            "rewards": batch.rewards,
            "discounts": batch.discounts,
            "next_target_q_values": following["q_values"],
            "next_log_probs": following["log_probs"],
            "alpha": self._alpha(learner),
            "huber_delta": self.huber_delta,
        }

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            if discrete:
                q_values = network_factory.run_critics(self._critic(learner.spec), params, batch.inputs)
                td = losses.sac_discrete_critic(q_values=q_values, actions=batch.actions, **backup)
            else:
                q_values = network_factory.run_critics(self._critic(learner.spec), params, batch.inputs, batch.actions)
                td = losses.sac_critic(q_values=q_values, **backup)
            term, extra = extra_term(self, "critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        (loss, (td_error, q_values, extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critics.params)
        rate = value_at(self.learning_rate, progress)
        critics, grad_norm = learner.critics.step(grads, self.optimizer, rate, self.max_grad_norm)
        metrics = {
            "critic_loss": loss,
            "q_value": batch.mean(q_values.mean(-1) if discrete else q_values),
            "critic_grad_norm": grad_norm,
        }
        return learner.replace(critics=critics), td_error, metrics, extra

    def _update_actor(
        self, key: Key, learner: Learner, batch: Batch, progress: Scalar
    ) -> tuple[Learner, Metrics, Metrics]:
        discrete, alpha = _is_discrete(learner.spec), self._alpha(learner)
        actor_loss = losses.sac_discrete_actor if discrete else losses.sac_actor
        alpha_loss = losses.sac_discrete_alpha if discrete else losses.sac_alpha

        def objective(params: PyTree) -> tuple[Array, tuple[dict[str, Any], Metrics]]:
            tried = self._sample_action_and_q(
                key, learner.spec, params, learner.critics.params, batch.obs, batch.inputs
            )
            loss = actor_loss(q_values=tried["q_values"], log_probs=tried["log_probs"], alpha=alpha)
            term, extra = extra_term(self, "actor", params, batch, **tried)
            return batch.weighted_mean(loss) + term, (tried, extra)

        (loss, (tried, extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.actor.params)
        rate = value_at(off_policy.actor_learning_rate(self), progress)
        actor, grad_norm = learner.actor.step(grads, self.optimizer, rate, self.max_grad_norm)

        def alpha_objective(log_alpha: Array) -> Array:
            target = self._target_entropy(learner.spec, batch)
            each = alpha_loss(log_alpha=log_alpha, log_probs=tried["log_probs"], target_entropy=target)
            return batch.weighted_mean(each)

        log_alpha = learner.log_alpha
        if self.learn_alpha:
            slope = jax.grad(alpha_objective)(log_alpha.params)
            log_alpha, _ = log_alpha.step(slope, optax.adam, value_at(self.learning_rate, progress), None)

        entropy = tried["distribution"].entropy() if discrete else -tried["log_probs"]
        metrics = {"actor_loss": loss, "actor_grad_norm": grad_norm, "entropy": batch.mean(entropy), "alpha": alpha}
        return learner.replace(actor=actor, log_alpha=log_alpha), metrics, extra

    def _sample_action_and_q(
        self, key: Key, spec: Spec, actor: PyTree, critics: PyTree, obs: PyTree, inputs: PyTree
    ) -> dict[str, Any]:
        """The log-probabilities and Q-values of every discrete action, or of one drawn continuous action."""
        distribution = self._distribution(spec, actor, obs, inputs)
        if _is_discrete(spec):
            drawn, log_probs = None, distribution.log_probs()
        else:
            axis = distribution.loc.ndim - 2
            drawn, log_probs = shards.drawn(lambda whole: whole.sample_and_log_prob(key), distribution, axis=axis)
        q_values = network_factory.run_critics(self._critic(spec), critics, inputs, drawn)
        return {"distribution": distribution, "actions": drawn, "log_probs": log_probs, "q_values": q_values}

    def _alpha(self, learner: Learner) -> Array:
        return jnp.exp(learner.log_alpha.params) if self.learn_alpha else jnp.float32(self.alpha)

    def _distribution(self, spec: Spec, actor: PyTree, obs: PyTree, inputs: PyTree) -> Any:
        return network_factory.masked(spec, obs, self._actor(spec).run(actor, inputs))

    def _target_entropy(self, spec: Spec, batch: Batch) -> Scalar:
        if self.target_entropy is not None:
            return self.target_entropy
        if not _is_discrete(spec):
            return -float(actions.size(spec.action_space))
        if not masks.present(spec):
            return 0.5 * jnp.log(actions.choices(spec.action_space))
        # Counting forbidden actions could put the target out of reach, and the temperature would grow for ever.
        each = 0.5 * jnp.log(masks.allowed(spec, batch.obs).sum(-1))
        weights = jnp.asarray(batch.weights) + 1e-12
        return shards.total((weights * each).sum()) / shards.total(weights.sum())

    def _actor(self, spec: Spec) -> Model:
        discrete, size = _is_discrete(spec), actions.size(spec.action_space)
        head = heads.ActionDistribution(spec=spec) if discrete else heads.SquashedNormal(size=size)
        return network_factory.build(self, spec, head, part="actor", withheld=self.critic_only)

    def _critic(self, spec: Spec) -> Model:
        if _is_discrete(spec):
            return network_factory.build(
                self, spec, heads.QValues(actions=actions.choices(spec.action_space)), part="critic"
            )
        return network_factory.build(self, spec, heads.Value(), part="critic")


def _is_discrete(spec: Spec) -> bool:
    return isinstance(spec.action_space, Discrete)

"""Deterministic policy gradients: DDPG, and TD3, which is DDPG with other settings."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import exploration, losses, targets
from jaxrl.agents import support
from jaxrl.agents.common import batches, hyperparameters, network_factory, off_policy, parameter_noise, recurrent
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.policies import Direct, Noisy
from jaxrl.agents.common.train_state import (
    ExtraLoss,
    TrainState,
    UpdateOutput,
    copy,
    extra_term,
    kernel_penalty,
    tick,
    with_extra_metrics,
)
from jaxrl.core import actions, shards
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
    target: dict[str, PyTree]
    normalizers: Normalizers
    target_phase: Array
    actor_phase: Array
    actor_metrics: Metrics  # Of the actor's latest step, to report while it waits.
    progress: Array
    noise_scale: Array | None


class DDPG(Record):
    """DDPG (Lillicrap et al., 2016), for a bounded `Box` of actions. `jaxrl train ddpg --help` lists its settings."""

    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None
    gamma: Scalar = 0.99
    noise: exploration.Noise = exploration.Gaussian(scale=0.1)
    parameter_noise: Scalar | None = None
    critics: int = static(default=1)
    policy_delay: int = 1
    target_noise: Scalar | None = None
    target_noise_clip: Scalar = 0.5
    l2_coef: Scalar | None = None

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
        parameter_noise.check(self, "noise.scale", getattr(self.noise, "scale", None))

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, their targets, the optimisers and the normalisers."""
        support.check(self, spec)
        actor_key, critic_key = jax.random.split(key)
        actor = self._actor(spec).init_params(actor_key)
        size = actions.size(spec.action_space)
        critics = network_factory.init_critics(critic_key, self._critic(spec), self.critics, action_size=size)
        return Learner(
            spec=spec,
            actor=TrainState.init(actor, self.optimizer, off_policy.actor_learning_rate(self)),
            critics=TrainState.init(critics, self.optimizer, self.learning_rate),
            target=copy({"actor": actor, "critics": critics}),
            normalizers=Normalizers.init(self, spec),
            target_phase=jnp.int32(0),
            actor_phase=jnp.int32(0),
            actor_metrics={"actor_loss": jnp.float32(0), "actor_grad_norm": jnp.float32(0)},
            progress=jnp.float32(0),
            noise_scale=parameter_noise.first_scale(self),
        )

    def policy(self, learner: Learner, *, explore: bool) -> Any:
        """The actor; exploring, with parameter noise or else action noise at the progress of the latest update."""
        actor = self._actor(learner.spec), learner.actor.params
        if not explore:
            return recurrent.policy(self, learner, Direct(), actor)
        critics = self._critic(learner.spec), learner.critics.params
        if learner.noise_scale is None:
            return recurrent.policy(self, learner, Noisy(noise=self.noise, progress=learner.progress), actor, critics)
        greedy = recurrent.policy(self, learner, Direct(), actor, critics)
        return parameter_noise.PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)

    def value(self, learner: Learner, obs: PyTree) -> Array:
        """The least of the critics' values of the actor's action. With memory, pass a `Rollout`."""
        _, inputs = recurrent.inputs_of(self, learner, obs)
        action = self._actor(learner.spec).run(learner.actor.params, inputs)
        return network_factory.run_critics(self._critic(learner.spec), learner.critics.params, inputs, action).min(0)

    def update(
        self, key: Key, learner: Learner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step of the critics; then one of the actor, and a target sync, if they are due."""
        batch = batches.prepare(self, learner, batch)
        learner, td_error, metrics, critic_extra = self._update_critics(key, learner, batch, progress)
        learner, actor_extra = self._update_actor(learner, batch, progress)
        learner, noise_metrics = self._adapt_noise(jax.random.fold_in(key, 1), learner, batch, progress)

        phase = tick(learner.target_phase, self.target_period)
        online = {"actor": learner.actor.params, "critics": learner.critics.params}
        target = targets.sync(online=online, target=learner.target, tau=self.tau, step=phase, period=self.target_period)
        learner = learner.replace(target=target, target_phase=phase, progress=jnp.float32(progress))
        metrics = with_extra_metrics(
            metrics | learner.actor_metrics | noise_metrics, actor=actor_extra, critic=critic_extra
        )
        return learner, UpdateOutput(metrics=metrics, priorities=batch.priorities(td_error))

    def _update_critics(
        self, key: Key, learner: Learner, batch: Batch, progress: Scalar
    ) -> tuple[Learner, Array, Metrics, Metrics]:
        critic = self._critic(learner.spec)
        next_actions = self._actor(learner.spec).run(learner.target["actor"], batch.next_inputs)
        if self.target_noise is not None:
            noise = self.target_noise * shards.drawn(
                lambda like: jax.random.normal(key, like.shape), next_actions, axis=-2
            )
            noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
            next_actions = jnp.clip(next_actions + noise, -1.0, 1.0)
        next_q = network_factory.run_critics(critic, learner.target["critics"], batch.next_inputs, next_actions)

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            q_values = network_factory.run_critics(critic, params, batch.inputs, batch.actions)
            td = losses.ddpg_critic(
                q_values=q_values,
                rewards=batch.rewards,
                discounts=batch.discounts,
                next_target_q_values=next_q,
                huber_delta=self.huber_delta,
            )
            term, extra = extra_term(self, "critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + kernel_penalty(params, self.l2_coef) + term, (
                td.td_error,
                q_values,
                extra,
            )

        (loss, (td_error, q_values, extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critics.params)
        rate = value_at(self.learning_rate, progress)
        critics, grad_norm = learner.critics.step(grads, self.optimizer, rate, self.max_grad_norm)
        metrics = {"critic_loss": loss, "q_value": batch.mean(q_values), "critic_grad_norm": grad_norm}
        return learner.replace(critics=critics), td_error, metrics, extra

    def _update_actor(self, learner: Learner, batch: Batch, progress: Scalar) -> tuple[Learner, Metrics]:
        def objective(params: PyTree) -> tuple[Array, Metrics]:
            chosen = self._actor(learner.spec).run(params, batch.inputs)
            q_values = self._critic(learner.spec).run(learner.critics.params[0], batch.inputs, chosen)
            term, extra = extra_term(self, "actor", params, batch, actions=chosen, q_values=q_values)
            loss = batch.weighted_mean(losses.ddpg_actor(q_values=q_values))
            return loss + kernel_penalty(params, self.l2_coef) + term, extra

        def step() -> tuple[TrainState, Metrics, Metrics]:
            (loss, extra), grads = jax.value_and_grad(objective, has_aux=True)(learner.actor.params)
            rate = value_at(off_policy.actor_learning_rate(self), progress)
            actor, grad_norm = learner.actor.step(grads, self.optimizer, rate, self.max_grad_norm)
            return actor, {"actor_loss": shards.mean(loss), "actor_grad_norm": grad_norm}, extra

        def wait() -> tuple[TrainState, Metrics, Metrics]:
            # A zero gradient would not do: the optimiser's momentum would still move the actor.
            return learner.actor, learner.actor_metrics, objective(learner.actor.params)[1]

        phase = tick(learner.actor_phase, self.policy_delay)
        actor, metrics, extra = jax.lax.cond(phase == 0, step, wait)
        return learner.replace(actor=actor, actor_metrics=metrics, actor_phase=phase), extra

    def _adapt_noise(self, key: Key, learner: Learner, batch: Batch, progress: Scalar) -> tuple[Learner, Metrics]:
        """The noise should move the actions as far as action noise would."""
        if learner.noise_scale is None:
            return learner, {}
        actor, params = self._actor(learner.spec), learner.actor.params

        def distance_to(noisy: PyTree) -> Array:
            squares = jnp.square(actor.run(noisy, batch.inputs) - actor.run(params, batch.inputs))
            return jnp.sqrt(shards.mean(batch.mean(squares.mean(-1))))

        noise: Any = self.noise
        return parameter_noise.adapted(key, learner, params, distance_to, value_at(noise.scale, progress))

    def _actor(self, spec: Spec) -> Model:
        head = heads.Action(size=actions.size(spec.action_space))
        return network_factory.build(self, spec, head, part="actor", withheld=self.critic_only)

    def _critic(self, spec: Spec) -> Model:
        return network_factory.build(self, spec, heads.Value(), part="critic")


class TD3(DDPG):
    """TD3 (Fujimoto et al., 2018): DDPG with twin critics, smoothed targets, and a delayed actor and target sync."""

    critics: int = static(default=2)
    policy_delay: int = 2
    target_period: int = 2
    target_noise: Scalar | None = 0.2

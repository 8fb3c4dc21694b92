"""Deterministic policy gradients: DDPG, and TD3, which is DDPG with other settings."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space

from jaxrl import exploration, losses, parallel, spaces, targets
from jaxrl.agents import checks, rules
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.learner import Learner
from jaxrl.agents.common.off_policy import OffPolicyAgent
from jaxrl.agents.common.outputs import ExtraLoss, UpdateOutput, merge_metrics
from jaxrl.agents.common.parameter_noise import PerturbedPolicy
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import TrainState, l2_penalty
from jaxrl.agents.settings.hyperparameters import setting, standard
from jaxrl.arrays import select
from jaxrl.core.record import static
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.replay import Hindsight, Sequences, Transitions, Uniform
from jaxrl.schedules import value_at
from jaxrl.spaces import Spec
from jaxrl.types import (
    Activation,
    Array,
    Cell,
    Key,
    LearningRate,
    Metrics,
    Module,
    OptimizerFactory,
    PyTree,
    Sampler,
    Scalar,
)


class DDPGLearner(Learner):
    actor: TrainState
    critics: TrainState
    target: dict[str, PyTree]
    target_phase: Array
    actor_phase: Array
    actor_metrics: Metrics  # Of the actor's latest step, to report while it waits.
    progress: Array
    noise_scale: Array | None


class DDPG(OffPolicyAgent[DDPGLearner]):
    """Deep deterministic policy gradient: an off-policy actor-critic, for a bounded `Box` of actions.

    The critic regresses on TD targets from Polyak-averaged target networks, and the deterministic actor follows the
    critic's gradient with respect to the action. It explores by action noise, or by parameter noise.

    References:
        Lillicrap et al., Continuous Control with Deep Reinforcement Learning, 2016. https://arxiv.org/abs/1509.02971
    """

    learning_rate: LearningRate = standard(1e-3)
    actor_learning_rate: LearningRate | None = standard(None)
    gamma: Scalar = standard(0.99)
    noise: exploration.Noise = standard(exploration.Gaussian(scale=0.2))
    parameter_noise: Scalar | None = standard(None)
    critics: int = standard(1)
    policy_delay: int = setting(
        1, check=checks.period(), help="Gradient steps of the critics for each one of the actor."
    )
    target_noise: Scalar | None = setting(
        None,
        check=checks.optional(checks.non_negative()),
        help="The scale of the noise on target actions, in the same units.",
    )
    target_noise_clip: Scalar = setting(
        0.5, check=checks.non_negative(), help="The bound on each element of that noise."
    )
    l2_coef: Scalar | None = standard(None)
    squash: str = standard("tanh")
    unsaturate: bool = standard(True)

    rollout_length: int = standard(1)
    updates: int = standard(1)
    batch_size: int = standard(256)
    buffer_size: int = standard(1_000_000)
    warmup_steps: int = standard(1_000)
    n_step: int | None = standard(None)
    sampler: Sampler = standard(Uniform())
    hindsight: Hindsight | None = standard(None)
    recorded_share: float | None = standard(None)
    tau: Scalar = standard(0.005)
    target_period: int = standard(1)
    huber_delta: Scalar | None = standard(None)

    memory: Cell | None = standard(None)
    memory_size: int = standard(64)
    feed_action: bool = standard(False)
    feed_reward: bool = standard(False)
    sequence_length: int = standard(16)
    burn_in: int = standard(4)

    hidden: tuple[int, ...] = standard((256, 256))
    activation: Activation = standard("relu")
    network: Module | None = standard(None)
    actor_network: Module | None = standard(None)
    critic_network: Module | None = standard(None)
    scale_bytes: bool = standard(True)
    sets: tuple[str, ...] = standard(())
    shared_encoder: bool = standard(False)
    critic_only: tuple[str, ...] = standard(())
    optimizer: OptimizerFactory = standard(optax.adam)
    max_grad_norm: Scalar | None = standard(None)
    normalize_observations: bool = standard(True)
    normalize_integers: bool = standard(True)
    normalize_rewards: bool = standard(True)
    scale_free: bool = standard(True)
    extra_loss: ExtraLoss | None = standard(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parameter_noise is not None:
            PerturbedPolicy.check_threshold("noise.scale", getattr(self.noise, "scale", None))

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return spaces.is_bounded_box(action_space)

    def init_learner(self, key: Key, spec: Spec) -> DDPGLearner:
        """The weights, their targets, the optimisers and the normalisers."""
        self.check_spec(spec)
        actor_key, critic_key = jax.random.split(key)
        size = spaces.action_size(spec)
        critics = self._critic(spec).init_ensemble(critic_key, self.critics, action_size=size)
        actor = self.share_encoder(self._actor(spec).init_params(actor_key), critics)
        return DDPGLearner(
            spec=spec,
            actor=TrainState.init(actor, self.make_optimizer(self.actor_learning_rate)),
            critics=TrainState.init(critics, self.make_optimizer()),
            target=targets.init({"actor": actor, "critics": critics}),
            normalizers=self.make_normalizers(spec),
            target_phase=jnp.int32(0),
            actor_phase=jnp.int32(0),
            actor_metrics={"actor_loss": jnp.float32(0), "actor_grad_norm": jnp.float32(0)},
            progress=jnp.float32(0),
            noise_scale=None if self.parameter_noise is None else jnp.float32(self.parameter_noise),
        )

    def policy(self, learner: DDPGLearner, *, explore: bool) -> NetworkPolicy | PerturbedPolicy:
        """The actor; exploring, with parameter noise or else action noise at the progress of the latest update."""
        actor = self._actor(learner.spec), learner.actor.params
        if not explore:
            return self.make_policy(learner, rules.Direct(), actor)
        critics = self._critic(learner.spec), learner.critics.params
        if learner.noise_scale is None:
            return self.make_policy(learner, rules.Noisy(noise=self.noise, progress=learner.progress), actor, critics)
        greedy = self.make_policy(learner, rules.Direct(), actor, critics)
        return PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)

    def value(self, learner: DDPGLearner, obs: PyTree) -> Array:
        """The minimum over critics of the value of the actor's action. With memory, pass a `Rollout`."""
        _, inputs = self.model_inputs(learner, obs)
        action = self._actor(learner.spec).run(learner.actor.params, inputs)
        q_values = self._critic(learner.spec).run_ensemble(learner.critics.params, inputs, action)
        return learner.normalizers.to_task_units(q_values.min(0))

    def update(
        self, key: Key, learner: DDPGLearner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[DDPGLearner, UpdateOutput]:
        """One gradient step of the critics; then one of the actor, and a target sync, if they are due."""
        batch = self.prepare_batch(learner, batch)
        learner, td_error, metrics, critic_extra = self._update_critics(key, learner, batch, progress)
        learner, actor_extra = self._update_actor(jax.random.fold_in(key, 2), learner, batch, progress)
        learner, noise_metrics = self._adapt_noise(jax.random.fold_in(key, 1), learner, batch, progress)

        phase = targets.tick(learner.target_phase, self.target_period)
        online = {"actor": learner.actor.params, "critics": learner.critics.params}
        target = targets.sync(online=online, target=learner.target, tau=self.tau, step=phase, period=self.target_period)
        learner = learner.replace(target=target, target_phase=phase, progress=jnp.float32(progress))
        metrics = merge_metrics(metrics | learner.actor_metrics | noise_metrics, actor=actor_extra, critic=critic_extra)
        return learner, UpdateOutput(metrics=metrics, priorities=batch.priorities(td_error))

    def for_validation(self) -> Self:
        """With no delay, or the actor's loss would be that of its last step in training."""
        return self.replace(policy_delay=1)

    def _update_critics(
        self, key: Key, learner: DDPGLearner, batch: Batch, progress: Scalar
    ) -> tuple[DDPGLearner, Array, Metrics, Metrics]:
        critic = self._critic(learner.spec)
        next_actions = self._actor(learner.spec).run(learner.target["actor"], batch.next_inputs)
        if self.target_noise is not None:
            noise = self.target_noise * parallel.drawn(
                lambda like: jax.random.normal(key, like.shape), next_actions, axis=-2
            )
            noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
            next_actions = jnp.clip(next_actions + noise, -1.0, 1.0)
        next_q = critic.run_ensemble(learner.target["critics"], batch.next_inputs, next_actions)

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            q_values = critic.run_ensemble(params, batch.inputs, batch.actions)
            td = losses.ddpg_critic(
                q_values=q_values,
                rewards=batch.rewards,
                discounts=batch.discounts,
                next_target_q_values=next_q,
                huber_delta=learner.normalizers.to_loss_units(self.huber_delta),
            )
            term, extra = self.extra_term("critic", params, batch, q_values=q_values)
            total = batch.weighted_mean(td.loss) + l2_penalty(params, self.l2_coef) + term
            return total, (td.td_error, q_values, extra)

        critics, step = learner.critics.minimize(loss, self.make_optimizer(), progress=progress, key=key)
        td_error, q_values, extra = step.aux
        metrics = {
            "critic_loss": step.loss,
            "q_value": learner.normalizers.to_task_units(batch.mean(q_values)),
            "critic_grad_norm": step.grad_norm,
        }
        actor = learner.actor.replace(params=self.share_encoder(learner.actor.params, critics.params))
        return learner.replace(actor=actor, critics=critics), td_error, metrics, extra

    def _update_actor(
        self, key: Key, learner: DDPGLearner, batch: Batch, progress: Scalar
    ) -> tuple[DDPGLearner, Metrics]:
        def loss(params: PyTree) -> tuple[Array, Metrics]:
            chosen = self._actor(learner.spec, recovers=self.unsaturate).run(params, batch.inputs)
            q_values = self._critic(learner.spec).run(learner.critics.params[0], batch.inputs, chosen)
            term, extra = self.extra_term("actor", params, batch, actions=chosen, q_values=q_values)
            total = (
                batch.weighted_mean(self._actor_loss(batch, chosen, q_values)) + l2_penalty(params, self.l2_coef) + term
            )
            return total, extra

        def learn() -> tuple[TrainState, Metrics, Metrics]:
            actor, step = learner.actor.minimize(
                loss, self.make_optimizer(self.actor_learning_rate), progress=progress, key=key
            )
            return actor, {"actor_loss": parallel.mean(step.loss), "actor_grad_norm": step.grad_norm}, step.aux

        def wait() -> tuple[TrainState, Metrics, Metrics]:
            # A zero gradient would not do: the optimiser's momentum would still move the actor.
            return learner.actor, learner.actor_metrics, loss(learner.actor.params)[1]

        phase = targets.tick(learner.actor_phase, self.policy_delay)
        if jax.default_backend() == "cpu":
            actor, metrics, extra = jax.lax.cond(phase == 0, learn, wait)
        else:  # A conditional would make an accelerator wait for the host.
            actor, metrics, extra = select(phase == 0, learn(), wait())
        return learner.replace(actor=actor, actor_metrics=metrics, actor_phase=phase), extra

    def _actor_loss(self, batch: Batch, actions: Array, q_values: Array) -> Array:
        return losses.ddpg_actor(q_values=q_values)

    def _adapt_noise(
        self, key: Key, learner: DDPGLearner, batch: Batch, progress: Scalar
    ) -> tuple[DDPGLearner, Metrics]:
        """The noise should move the actions as far as action noise would."""
        if not isinstance(policy := self.policy(learner, explore=True), PerturbedPolicy):
            return learner, {}
        actor, params = policy.greedy.model, policy.greedy.params

        def distance_to(noisy: PyTree) -> Array:
            squares = jnp.square(actor.run(noisy, batch.inputs) - actor.run(params, batch.inputs))
            return jnp.sqrt(parallel.mean(batch.mean(squares.mean(-1))))

        noise: PyTree = self.noise
        scale, metrics = policy.adapt_scale(key, distance_to, value_at(noise.scale, progress))
        return learner.replace(noise_scale=scale), metrics

    def _actor(self, spec: Spec, *, recovers: bool = False) -> Model:
        head = heads.Action(size=spaces.action_size(spec), squash=self.squash, recovers=recovers)
        return self.make_model(spec, head, part="actor")

    def _critic(self, spec: Spec) -> Model:
        return self.make_model(spec, heads.Value(), part="critic")


class TD3(DDPG):
    """Twin delayed DDPG: clipped double Q-learning, target policy smoothing, and delayed actor and target updates.

    References:
        Fujimoto et al., Addressing Function Approximation Error in Actor-Critic Methods, 2018.
        https://arxiv.org/abs/1802.09477
    """

    critics: int = static(default=2)
    policy_delay: int = 2
    target_period: int = 2
    target_noise: Scalar | None = 0.2

"""Soft actor-critic, and REDQ and DroQ, which are that with other settings."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space
from gymnasium.spaces import Discrete

from jaxrl import losses, parallel, spaces, targets
from jaxrl.agents import checks, rules
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.learner import Learner
from jaxrl.agents.common.off_policy import OffPolicyAgent
from jaxrl.agents.common.outputs import ExtraLoss, UpdateOutput, merge_metrics
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import Optimizer, TrainState
from jaxrl.agents.settings.hyperparameters import setting, standard
from jaxrl.arrays import pick
from jaxrl.core.record import static
from jaxrl.network_state import in_training
from jaxrl.networks import MLP, heads
from jaxrl.networks.model import Model
from jaxrl.replay import Hindsight, Sequences, Transitions, Uniform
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

_ACTOR_METRICS = ("actor_loss", "actor_grad_norm", "entropy")


class SACLearner(Learner):
    actor: TrainState
    critics: TrainState
    log_alpha: TrainState
    target: PyTree
    target_phase: Array
    actor_phase: Array | None = None  # This and the next are for a policy_delay.
    actor_metrics: Metrics | None = None


class SAC(OffPolicyAgent[SACLearner]):
    """Soft actor-critic: off-policy maximum-entropy RL, for a bounded `Box` or for `Discrete` actions.

    The critics regress on soft TD targets, from the minimum over target critics (clipped double Q). The stochastic
    policy maximises Q plus `alpha` times its entropy, by the reparameterisation trick, or for discrete actions by the
    exact expectation. The temperature `alpha` can be tuned automatically, toward a target entropy.

    References:
        Haarnoja et al., Soft Actor-Critic Algorithms and Applications, 2018. https://arxiv.org/abs/1812.05905
        Christodoulou, Soft Actor-Critic for Discrete Action Settings, 2019. https://arxiv.org/abs/1910.07207
    """

    learning_rate: LearningRate = standard(1e-3)
    actor_learning_rate: LearningRate | None = standard(None)
    gamma: Scalar = standard(0.99)
    critics: int = standard(2)
    target_critics: int | None = setting(
        None,
        check=checks.optional(checks.size()),
        static=True,
        help="Targets use the minimum over this many critics, drawn anew, and the actor the mean of all (REDQ).",
    )
    policy_delay: int = setting(
        1, check=checks.size(), static=True, help="Gradient steps of the critics for each one of the actor."
    )
    alpha: Scalar = standard(0.1)
    learn_alpha: bool = standard(True)
    target_entropy: Scalar | None = standard(None)
    squash: str = standard("tanh")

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
    layer_norm: bool = standard(False)
    dropout: float = setting(
        0.0,
        check=checks.number(low=0.0, high=0.99),
        static=True,
        help="The critics' rate of dropout, in their targets too. The actor then uses their mean (DroQ).",
    )
    network: Module | None = standard(None)
    actor_network: Module | None = standard(None)
    critic_network: Module | None = standard(None)
    scale_bytes: bool = standard(True)
    sets: tuple[str, ...] = standard(())
    choose_from: str | None = standard(None)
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
        if (self.target_critics or 0) > self.critics:
            raise ValueError(f"target_critics is {self.target_critics}, but there are only {self.critics} critics.")
        if self.dropout and self.shared_encoder:
            raise ValueError("shared_encoder rules out dropout.")

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Discrete) or spaces.is_bounded_box(action_space)

    def init_learner(self, key: Key, spec: Spec) -> SACLearner:
        """The weights, the critics' targets, the temperature, the optimisers and the normalisers."""
        self.check_spec(spec)
        actor_key, critic_key = jax.random.split(key)
        size = None if _is_discrete(spec) else spaces.action_size(spec)
        critics = self._critic(spec).init_ensemble(critic_key, self.critics, action_size=size)
        actor = self.share_encoder(self._actor(spec).init_params(actor_key), critics)
        return SACLearner(
            spec=spec,
            actor=TrainState.init(actor, self.make_optimizer(self.actor_learning_rate)),
            critics=TrainState.init(critics, self.make_optimizer()),
            log_alpha=TrainState.init(jnp.log(jnp.float32(self.alpha)), self._alpha_optimizer()),
            target=targets.init(critics),
            normalizers=self.make_normalizers(spec),
            target_phase=jnp.int32(0),
            actor_phase=None if self.policy_delay == 1 else jnp.int32(0),
            actor_metrics=None if self.policy_delay == 1 else {name: jnp.float32(0) for name in _ACTOR_METRICS},
        )

    def policy(self, learner: SACLearner, *, explore: bool) -> NetworkPolicy:
        """Samples the actor's distribution, or takes its mode."""
        actor = self._actor(learner.spec), learner.actor.params
        if not explore:
            return self.make_policy(learner, rules.Mode(), actor)
        return self.make_policy(learner, rules.Sample(), actor, (self._critic(learner.spec), learner.critics.params))

    def value(self, learner: SACLearner, obs: PyTree) -> Array:
        """The greedy action's value as the actor sees it, with the entropy bonus of later steps.

        With memory, pass a `Rollout`.
        """
        obs, inputs = self.model_inputs(learner, obs)
        action = self._distribution(learner.spec, learner.actor.params, obs, inputs).mode()
        if _is_discrete(learner.spec):
            values = pick(self._pooled(self._q_values(learner.spec, learner.critics.params, inputs, None)), action)
        else:
            values = self._pooled(self._q_values(learner.spec, learner.critics.params, inputs, action))
        return learner.normalizers.to_task_units(values)

    def update(
        self, key: Key, learner: SACLearner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[SACLearner, UpdateOutput]:
        """One gradient step of the critics; then one of the actor and the temperature, and a target sync, if due."""
        critic_key, actor_key = jax.random.split(key)
        batch = self.prepare_batch(learner, batch)
        learner, td_error, critic_metrics, critic_extra = self._update_critics(critic_key, learner, batch, progress)
        learner, actor_metrics, actor_extra = self._update_actor(actor_key, learner, batch, progress)
        metrics = merge_metrics(critic_metrics | actor_metrics, actor=actor_extra, critic=critic_extra)
        return self._sync_target(learner), UpdateOutput(metrics=metrics, priorities=batch.priorities(td_error))

    def for_validation(self) -> Self:
        """With no delay, or the actor's loss would be that of its last step in training."""
        return self if self.policy_delay == 1 else self.replace(policy_delay=1)

    def _update_critics(
        self, key: Key, learner: SACLearner, batch: Batch, progress: Scalar
    ) -> tuple[SACLearner, Array, Metrics, Metrics]:
        following = self._sample_actions(key, learner.spec, learner.actor.params, batch.next_obs, batch.next_inputs)

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            td, q_values = self._td_loss(jax.random.fold_in(key, 1), learner, batch, params, following)
            term, extra = self.extra_term("critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        critics, step = learner.critics.minimize(loss, self.make_optimizer(), progress=progress, key=key)
        td_error, q_values, extra = step.aux
        q_value = batch.mean(q_values.mean(-1) if _is_discrete(learner.spec) else q_values)
        metrics = {
            "critic_loss": step.loss,
            "q_value": learner.normalizers.to_task_units(q_value),
            "critic_grad_norm": step.grad_norm,
        }
        actor = learner.actor.replace(params=self.share_encoder(learner.actor.params, critics.params))
        return learner.replace(actor=actor, critics=critics), td_error, metrics, extra

    def _td_loss(
        self, key: Key, learner: SACLearner, batch: Batch, params: PyTree, following: dict[str, PyTree]
    ) -> tuple[losses.TDLoss, Array]:
        """Each critic's loss on each example, and the Q-values. `following` has the actions at the next states."""
        q_values, next_q = self._now_and_next(key, learner, batch, params, following["actions"])
        backup: dict[str, PyTree] = {
            "q_values": q_values,
            "rewards": batch.rewards,
            "discounts": batch.discounts,
            "next_target_q_values": next_q,
            "next_log_probs": following["log_probs"],
            "alpha": self._alpha(learner),
            "huber_delta": learner.normalizers.to_loss_units(self.huber_delta),
        }
        if _is_discrete(learner.spec):
            return losses.sac_discrete_critic(actions=batch.actions, **backup), q_values
        return losses.sac_critic(**backup), q_values

    def _now_and_next(
        self, key: Key, learner: SACLearner, batch: Batch, params: PyTree, next_actions: Array | None
    ) -> tuple[Array, Array]:
        """The critics' outputs for the batch's steps, and the target critics' for the next."""
        (dropout_key, choice_key), spec = jax.random.split(key), learner.spec
        q_values = self._critic(spec).run_ensemble(params, batch.inputs, None if _is_discrete(spec) else batch.actions)
        next_q = self._run_fixed(dropout_key, spec, learner.target, batch.next_inputs, next_actions)
        if self.target_critics is not None:
            next_q = jax.random.choice(choice_key, next_q, (self.target_critics,), replace=False)
        return q_values, next_q

    def _update_actor(
        self, key: Key, learner: SACLearner, batch: Batch, progress: Scalar
    ) -> tuple[SACLearner, Metrics, Metrics]:
        spec, discrete, alpha = learner.spec, _is_discrete(learner.spec), self._alpha(learner)
        actor_loss = losses.sac_discrete_actor if discrete else losses.sac_actor
        alpha_loss = losses.sac_discrete_alpha if discrete else losses.sac_alpha

        def loss(params: PyTree) -> tuple[Array, tuple[dict[str, PyTree], Metrics]]:
            tried = self._sample_actions(key, spec, params, batch.obs, batch.inputs)
            critics = learner.critics.params
            tried["q_values"] = self._q_values(
                spec, critics, batch.inputs, tried["actions"], jax.random.fold_in(key, 1)
            )
            each = actor_loss(q_values=self._pooled(tried["q_values"])[None], log_probs=tried["log_probs"], alpha=alpha)
            term, extra = self.extra_term("actor", params, batch, **tried)
            return batch.weighted_mean(each) + term, (tried, extra)

        def learn() -> tuple[TrainState, TrainState, Metrics, Metrics]:
            optimizer = self.make_optimizer(self.actor_learning_rate)
            actor, step = learner.actor.minimize(loss, optimizer, progress=progress, key=key)
            tried, extra = step.aux

            def temperature_loss(log_alpha: Array) -> tuple[Array, None]:
                target = self._target_entropy(spec, batch)
                each = alpha_loss(log_alpha=log_alpha, log_probs=tried["log_probs"], target_entropy=target)
                return batch.weighted_mean(each), None

            log_alpha = learner.log_alpha
            if self.learn_alpha:
                log_alpha, _ = log_alpha.minimize(temperature_loss, self._alpha_optimizer(), progress=progress)
            entropy = batch.mean(tried["distribution"].entropy() if discrete else -tried["log_probs"])
            return actor, log_alpha, dict(zip(_ACTOR_METRICS, (step.loss, step.grad_norm, entropy), strict=True)), extra

        def wait() -> tuple[TrainState, TrainState, Metrics | None, Metrics]:
            return learner.actor, learner.log_alpha, learner.actor_metrics, loss(learner.actor.params)[1][1]

        if learner.actor_phase is None or self.policy_delay == 1:
            actor, log_alpha, metrics, extra = learn()
        else:
            phase = targets.tick(learner.actor_phase, self.policy_delay)
            actor, log_alpha, metrics, extra = jax.lax.cond(phase == 0, learn, wait)
            learner = learner.replace(actor_phase=phase, actor_metrics=parallel.mean(metrics))
        return (
            learner.replace(actor=actor, log_alpha=log_alpha),
            metrics | {"alpha": learner.normalizers.to_task_units(alpha)},
            extra,
        )

    def _sync_target(self, learner: SACLearner) -> SACLearner:
        phase = targets.tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=learner.critics.params, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        return learner.replace(target=target, target_phase=phase)

    def _sample_actions(self, key: Key, spec: Spec, actor: PyTree, obs: PyTree, inputs: PyTree) -> dict[str, PyTree]:
        """The log-probabilities of every discrete action, or one drawn continuous action with its own."""
        distribution = self._distribution(spec, actor, obs, inputs)
        if _is_discrete(spec):
            drawn, log_probs = None, distribution.log_probs()
        else:
            axis = distribution.loc.ndim - 2
            drawn, log_probs = parallel.drawn(lambda whole: whole.sample_and_log_prob(key), distribution, axis=axis)
        return {"distribution": distribution, "actions": drawn, "log_probs": log_probs}

    def _run_fixed(self, key: Key | None, spec: Spec, critics: PyTree, inputs: PyTree, actions: Array | None) -> Array:
        """The outputs of critics that are not being trained. With a key, their `dropout` is on all the same."""

        def run(params: PyTree) -> Array:
            return self._critic(spec).run_ensemble(params, inputs, actions)

        return in_training(run, critics, key)[0] if self.dropout and key is not None else run(critics)

    def _q_values(
        self, spec: Spec, critics: PyTree, inputs: PyTree, actions: Array | None, key: Key | None = None
    ) -> Array:
        return self._run_fixed(key, spec, critics, inputs, actions)

    def _pooled(self, q_values: Array) -> Array:
        """What the actor maximises, of the critics on the first axis."""
        return q_values.mean(0) if self.target_critics or self.dropout else q_values.min(0)

    def _alpha(self, learner: SACLearner) -> Array:
        fixed = learner.normalizers.to_loss_units(jnp.float32(self.alpha))
        return jnp.exp(learner.log_alpha.params) if self.learn_alpha else fixed

    def _alpha_optimizer(self) -> Optimizer:
        """Always Adam: the user's optimiser might decay the temperature as if it were a weight."""
        return Optimizer(learning_rate=self.learning_rate)

    def _distribution(self, spec: Spec, actor: PyTree, obs: PyTree, inputs: PyTree) -> PyTree:
        return spaces.masked(spec, obs, self._actor(spec).run(actor, inputs))

    def _target_entropy(self, spec: Spec, batch: Batch) -> Scalar:
        if self.target_entropy is not None:
            return self.target_entropy
        if not _is_discrete(spec):
            return -float(spaces.action_size(spec))
        if (allowed := spaces.allowed(spec, batch.obs)) is None:
            return 0.5 * jnp.log(spaces.action_size(spec))
        # Counting forbidden actions could put the target out of reach, and the temperature would grow for ever.
        each = 0.5 * jnp.log(allowed.sum(-1))
        weights = jnp.asarray(batch.weights) + 1e-12
        return parallel.total((weights * each).sum()) / parallel.total(weights.sum())

    def _actor(self, spec: Spec) -> Model:
        discrete, size = _is_discrete(spec), spaces.action_size(spec)
        head = heads.ActionDistribution(spec=spec) if discrete else heads.SquashedNormal(size=size, squash=self.squash)
        return self.make_model(spec, head, part="actor")

    def _critic(self, spec: Spec) -> Model:
        mlp = MLP(hidden=self.hidden, activation=self.activation, dropout=self.dropout, layer_norm=self.layer_norm)
        return self.make_model(spec, self._critic_head(spec), part="critic").clone(mlp=mlp)

    def _critic_head(self, spec: Spec) -> Module:
        return heads.QValues(actions=spaces.action_size(spec)) if _is_discrete(spec) else heads.Value()


class REDQ(SAC):
    """SAC with 20 critic updates a step, and targets from a random 2 of 10 critics.

    References:
        Chen et al., Randomized Ensembled Double Q-Learning, 2021. https://arxiv.org/abs/2101.05982
    """

    critics: int = standard(10)
    target_critics: int | None = static(default=2)
    updates: int = standard(20)
    policy_delay: int = static(default=20)


class DroQ(SAC):
    """SAC with 20 critic updates a step, and dropout and LayerNorm in its two critics.

    References:
        Hiraoka et al., Dropout Q-Functions for Doubly Efficient RL, 2022. https://arxiv.org/abs/2110.02034
    """

    layer_norm: bool = standard(True)
    dropout: float = static(default=0.01)
    updates: int = standard(20)
    policy_delay: int = static(default=20)


def _is_discrete(spec: Spec) -> bool:
    return isinstance(spec.action_space, Discrete)

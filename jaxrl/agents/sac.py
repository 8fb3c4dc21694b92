"""Soft actor-critic."""

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space
from gymnasium.spaces import Discrete

from jaxrl import Spec, losses, parallel, spaces, targets
from jaxrl.agents import (
    Batch,
    ExtraLoss,
    Learner,
    Model,
    NetworkPolicy,
    OffPolicyAgent,
    Optimizer,
    TrainState,
    UpdateOutput,
    merge_metrics,
    rules,
    standard,
)
from jaxrl.arrays import pick
from jaxrl.networks import heads
from jaxrl.replay import Sequences, Transitions, Uniform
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


class SACLearner(Learner):
    actor: TrainState
    critics: TrainState
    log_alpha: TrainState
    target: PyTree
    target_phase: Array


class SAC(OffPolicyAgent[SACLearner]):
    """SAC (Haarnoja et al., 2018), for a bounded `Box` or for `Discrete` actions (Christodoulou, 2019).

    Where it draws one continuous action, it takes the exact expectation over discrete ones.
    `jaxrl train sac --help` explains each setting.
    """

    learning_rate: LearningRate = standard(1e-3)
    actor_learning_rate: LearningRate | None = standard(None)
    gamma: Scalar = standard(0.99)
    critics: int = standard(2)
    alpha: Scalar = standard(0.1)
    learn_alpha: bool = standard(True)
    target_entropy: Scalar | None = standard(None)
    squash: str = standard("tanh")

    rollout_length: int = standard(1)
    updates: int = standard(1)
    batch_size: int = standard(256)
    buffer_size: int = standard(1_000_000)
    warmup_steps: int = standard(1_000)
    n_step: int = standard(1)
    sampler: Sampler = standard(Uniform())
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
    shared_encoder: bool = standard(False)
    critic_only: tuple[str, ...] = standard(())
    optimizer: OptimizerFactory = standard(optax.adam)
    max_grad_norm: Scalar | None = standard(None)
    normalize_observations: bool = standard(False)
    normalize_rewards: bool = standard(False)
    extra_loss: ExtraLoss | None = standard(None)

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
        )

    def policy(self, learner: SACLearner, *, explore: bool) -> NetworkPolicy:
        """Samples the actor's distribution, or takes its mode."""
        actor = self._actor(learner.spec), learner.actor.params
        if not explore:
            return self.make_policy(learner, rules.Mode(), actor)
        return self.make_policy(learner, rules.Sample(), actor, (self._critic(learner.spec), learner.critics.params))

    def value(self, learner: SACLearner, obs: PyTree) -> Array:
        """The minimum over critics of the greedy action's value, with the entropy bonus of later steps.

        With memory, pass a `Rollout`.
        """
        (obs, inputs), critic = self.model_inputs(learner, obs), self._critic(learner.spec)
        action = self._distribution(learner.spec, learner.actor.params, obs, inputs).mode()
        if _is_discrete(learner.spec):
            return pick(critic.run_ensemble(learner.critics.params, inputs).min(0), action)
        return critic.run_ensemble(learner.critics.params, inputs, action).min(0)

    def update(
        self, key: Key, learner: SACLearner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[SACLearner, UpdateOutput]:
        """One gradient step each of the critics, the actor and the temperature, and a target sync if one is due."""
        critic_key, actor_key = jax.random.split(key)
        batch = self.prepare_batch(learner, batch)
        learner, td_error, critic_metrics, critic_extra = self._update_critics(critic_key, learner, batch, progress)
        learner, actor_metrics, actor_extra = self._update_actor(actor_key, learner, batch, progress)

        phase = targets.tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=learner.critics.params, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        metrics = merge_metrics(critic_metrics | actor_metrics, actor=actor_extra, critic=critic_extra)
        output = UpdateOutput(metrics=metrics, priorities=batch.priorities(td_error))
        return learner.replace(target=target, target_phase=phase), output

    def _update_critics(
        self, key: Key, learner: SACLearner, batch: Batch, progress: Scalar
    ) -> tuple[SACLearner, Array, Metrics, Metrics]:
        discrete = _is_discrete(learner.spec)
        following = self._sample_action_and_q(
            key, learner.spec, learner.actor.params, learner.target, batch.next_obs, batch.next_inputs
        )
        backup: dict[str, PyTree] = {
            "rewards": batch.rewards,
            "discounts": batch.discounts,
            "next_target_q_values": following["q_values"],
            "next_log_probs": following["log_probs"],
            "alpha": self._alpha(learner),
            "huber_delta": self.huber_delta,
        }

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            if discrete:
                q_values = self._critic(learner.spec).run_ensemble(params, batch.inputs)
                td = losses.sac_discrete_critic(q_values=q_values, actions=batch.actions, **backup)
            else:
                q_values = self._critic(learner.spec).run_ensemble(params, batch.inputs, batch.actions)
                td = losses.sac_critic(q_values=q_values, **backup)
            term, extra = self.extra_term("critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        critics, step = learner.critics.minimize(loss, self.make_optimizer(), progress=progress, key=key)
        td_error, q_values, extra = step.aux
        q_value = batch.mean(q_values.mean(-1) if discrete else q_values)
        metrics = {"critic_loss": step.loss, "q_value": q_value, "critic_grad_norm": step.grad_norm}
        actor = learner.actor.replace(params=self.share_encoder(learner.actor.params, critics.params))
        return learner.replace(actor=actor, critics=critics), td_error, metrics, extra

    def _update_actor(
        self, key: Key, learner: SACLearner, batch: Batch, progress: Scalar
    ) -> tuple[SACLearner, Metrics, Metrics]:
        discrete, alpha = _is_discrete(learner.spec), self._alpha(learner)
        actor_loss = losses.sac_discrete_actor if discrete else losses.sac_actor
        alpha_loss = losses.sac_discrete_alpha if discrete else losses.sac_alpha

        def loss(params: PyTree) -> tuple[Array, tuple[dict[str, PyTree], Metrics]]:
            tried = self._sample_action_and_q(
                key, learner.spec, params, learner.critics.params, batch.obs, batch.inputs
            )
            each = actor_loss(q_values=tried["q_values"], log_probs=tried["log_probs"], alpha=alpha)
            term, extra = self.extra_term("actor", params, batch, **tried)
            return batch.weighted_mean(each) + term, (tried, extra)

        actor, step = learner.actor.minimize(
            loss, self.make_optimizer(self.actor_learning_rate), progress=progress, key=key
        )
        tried, extra = step.aux

        def temperature_loss(log_alpha: Array) -> tuple[Array, None]:
            target = self._target_entropy(learner.spec, batch)
            each = alpha_loss(log_alpha=log_alpha, log_probs=tried["log_probs"], target_entropy=target)
            return batch.weighted_mean(each), None

        log_alpha = learner.log_alpha
        if self.learn_alpha:
            log_alpha, _ = log_alpha.minimize(temperature_loss, self._alpha_optimizer(), progress=progress)

        entropy = tried["distribution"].entropy() if discrete else -tried["log_probs"]
        metrics = {"actor_loss": step.loss, "actor_grad_norm": step.grad_norm, "entropy": batch.mean(entropy)}
        return learner.replace(actor=actor, log_alpha=log_alpha), metrics | {"alpha": alpha}, extra

    def _sample_action_and_q(
        self, key: Key, spec: Spec, actor: PyTree, critics: PyTree, obs: PyTree, inputs: PyTree
    ) -> dict[str, PyTree]:
        """The log-probabilities and Q-values of every discrete action, or of one drawn continuous action."""
        distribution = self._distribution(spec, actor, obs, inputs)
        if _is_discrete(spec):
            drawn, log_probs = None, distribution.log_probs()
        else:
            axis = distribution.loc.ndim - 2
            drawn, log_probs = parallel.drawn(lambda whole: whole.sample_and_log_prob(key), distribution, axis=axis)
        q_values = self._critic(spec).run_ensemble(critics, inputs, drawn)
        return {"distribution": distribution, "actions": drawn, "log_probs": log_probs, "q_values": q_values}

    def _alpha(self, learner: SACLearner) -> Array:
        return jnp.exp(learner.log_alpha.params) if self.learn_alpha else jnp.float32(self.alpha)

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
        if _is_discrete(spec):
            return self.make_model(spec, heads.QValues(actions=spaces.action_size(spec)), part="critic")
        return self.make_model(spec, heads.Value(), part="critic")


def _is_discrete(spec: Spec) -> bool:
    return isinstance(spec.action_space, Discrete)

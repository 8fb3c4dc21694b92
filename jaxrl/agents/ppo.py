"""Proximal policy optimisation."""

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, parallel, replay, returns, schedules
from jaxrl.agents import checks
from jaxrl.agents.common.actor_critic import ActorCriticAgent, ActorCriticLearner, mask_padding, standardize
from jaxrl.agents.common.learner import AgentState, prime_normalizers
from jaxrl.agents.common.outputs import ExtraLoss, UpdateOutput, merge_metrics
from jaxrl.agents.settings.hyperparameters import setting, standard
from jaxrl.arrays import masked_mean, merge_axes, select
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.distributions import Distribution
from jaxrl.schedules import value_at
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
    Scalar,
    Scheduled,
)

_Carry = tuple[ActorCriticLearner, Array]  # With whether the KL is still within its target.


class PPOBatch(Record):
    """A batch for PPO's update, as `PPO.make_batch` builds it. Every leaf is [B, ...], or with memory [T, B, ...].

    Attributes:
        obs: As the environment gave them.
        actions: As the policy's distribution drew them, before scaling and clipping: its `extras["sample"]`.
        log_probs: Of those actions, under the policy that acted.
        values: The critic's predictions at that time. These and the next two are in the task's units.
        advantages: Before normalisation.
        targets: For the critic.
        distribution: The policy that acted. Only the KL penalty needs it.
        valid: False for examples to ignore; `None` if there are none.
        memory: What recurrent networks need of the time before each sequence and step; `None` without memory.
    """

    obs: PyTree
    actions: PyTree
    log_probs: Array
    values: Array
    advantages: Array
    targets: Array
    distribution: Distribution | None = None
    valid: Array | None = None
    memory: PyTree = None


class PPO(ActorCriticAgent):
    """Proximal policy optimisation: an on-policy actor-critic, for any action space.

    Each iteration collects `rollout_length` steps from every environment with the stochastic policy, and estimates
    advantages with GAE. It then takes `epochs` passes of minibatch gradient steps on the clipped surrogate objective,
    which keeps the new policy near the one that collected, with a value loss and an entropy bonus.

    References:
        Schulman et al., Proximal Policy Optimization Algorithms, 2017. https://arxiv.org/abs/1707.06347
    """

    learning_rate: LearningRate = standard(schedules.Linear(start=5e-4, end=5e-5))
    critic_rate_factor: Scalar = standard(5.0)
    gamma: Scalar = standard(0.99)
    gae_lambda: Scalar = standard(0.9)
    rollout_length: int = standard(256)
    epochs: int = standard(10)
    minibatches: int | None = standard(None)

    clip: Scheduled | None = standard(0.2)
    value_clip: Scheduled | None = setting(
        None,
        check=checks.optional(checks.scheduled()),
        help="How far values may move in one iteration, or a schedule of it.",
    )
    target_kl: Scalar | None = setting(
        None,
        check=checks.optional(checks.positive()),
        help="Stop an iteration's updates once the KL exceeds 1.5 times this.",
    )
    kl_coef: Scalar | None = standard(None)
    kl_penalty_target: Scalar | None = standard(0.01)
    entropy_coef: Scheduled = standard(schedules.Linear(start=0.02, end=0.0))
    value_coef: Scalar = standard(0.5)
    normalize_advantages: bool = standard(True)

    memory: Cell | None = standard(None)
    memory_size: int = standard(64)
    feed_action: bool = standard(False)
    feed_reward: bool = standard(False)
    sequence_length: int = standard(16)

    shared_network: bool = standard(False)
    hidden: tuple[int, ...] = standard((64, 64))
    activation: Activation = standard("tanh")
    network: Module | None = standard(None)
    actor_network: Module | None = standard(None)
    critic_network: Module | None = standard(None)
    scale_bytes: bool = standard(True)
    sets: tuple[str, ...] = standard(())
    choose_from: str | None = standard(None)
    critic_only: tuple[str, ...] = standard(())
    optimizer: OptimizerFactory = standard(optax.adam)
    max_grad_norm: Scalar | None = standard(0.5)
    normalize_observations: bool = standard(True)
    normalize_integers: bool = standard(True)
    normalize_rewards: bool = standard(True)
    scale_free: bool = standard(True)
    extra_loss: ExtraLoss | None = standard(None)

    def learn(
        self, key: Key, state: AgentState[ActorCriticLearner], rollout: Rollout, progress: Scalar
    ) -> tuple[AgentState[ActorCriticLearner], Metrics]:
        """Several epochs of minibatch updates. The metrics are means over the minibatches that were looked at."""
        learner = prime_normalizers(self, state.learner, rollout)
        data = self.make_batch(learner, rollout)
        size, axis = self.minibatch_size(data.targets.shape), data.targets.ndim - 1

        def step(carry: _Carry, batch: PPOBatch) -> tuple[_Carry, PyTree]:
            learner, going = carry
            updated, out = self.update(key, learner, batch, progress=progress)
            if self.target_kl is None and batch.valid is None:
                return (updated, going), (out.metrics, going, going)
            is_seen = going & (batch.valid is None or parallel.pany(batch.valid.any()))
            if self.target_kl is not None:
                going &= ~(parallel.mean(out.metrics["approx_kl"]) > 1.5 * self.target_kl)
            return (select(is_seen & going, updated, learner), going), (out.metrics, is_seen, is_seen & going)

        def epoch(carry: _Carry, key: Key) -> tuple[_Carry, PyTree]:
            return jax.lax.scan(step, carry, replay.minibatches(parallel.per_device_key(key), data, size, axis=axis))

        begin = (learner, jnp.bool(True))
        (learner, _), (each, seen, applied) = jax.lax.scan(epoch, begin, jax.random.split(key, self.epochs))
        metrics = {name: masked_mean(values, seen) for name, values in each.items()}
        own = {"updates": jnp.float32(applied.sum()), "explained_variance": _explained_variance(data)}

        if self.kl_coef is not None and self.kl_penalty_target is not None and data.distribution is not None:
            obs = learner.normalizers.obs(data.obs)
            inputs = self.sequence_inputs(learner, obs, data.memory)
            now, _ = self.forward(learner.spec, learner.networks.params, obs, inputs)
            learner = self.adapt_kl(learner, masked_mean(data.distribution.kl(now), data.valid), self.kl_penalty_target)
        learner = self.update_statistics(key, learner.replace(normalizers=state.learner.normalizers), rollout)
        return state.replace(learner=learner), merge_metrics(own, update=metrics)

    def make_batch(self, learner: ActorCriticLearner, rollout: Rollout) -> PPOBatch:
        """Estimate the advantages in a rollout of `policy(learner, explore=True)`.

        The batch is flattened to [T * B, ...], or with memory cut into sequences, which may span episodes.
        """
        rollout = mask_padding(rollout)
        values = self.value(learner, rollout)
        advantages = returns.gae(
            rewards=learner.normalizers.to_task_units(learner.normalizers.rewards(rollout.rewards)),
            values=values,
            next_values=self.next_values(learner, rollout),
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )
        batch = PPOBatch(
            obs=rollout.obs,
            actions=rollout.extras["sample"],
            log_probs=rollout.extras["log_prob"],
            values=values,
            advantages=advantages,
            targets=advantages + values,
            distribution=rollout.extras.get("distribution"),
            valid=rollout.valid,
        )
        if self.memory is None:
            return merge_axes(batch, 2)
        batch, memory = self.to_sequences(batch, rollout)
        return batch.replace(memory=memory)

    def update(
        self, key: Key, learner: ActorCriticLearner, batch: PPOBatch, *, progress: Scalar = 0.0
    ) -> tuple[ActorCriticLearner, UpdateOutput]:
        """One gradient step on one minibatch."""
        if not isinstance(batch, PPOBatch):
            raise TypeError(f"batch must be a jaxrl.agents.PPOBatch, but is a {type(batch).__name__}.")
        if self.kl_coef is not None and batch.distribution is None:
            raise ValueError("kl_coef needs batch.distribution, the policy that acted.")
        if (self.memory is None) != (batch.memory is None):
            raise ValueError("batch.memory is for agents with memory, and they need it; use make_batch.")
        scale = learner.normalizers.to_loss_units
        batch = batch.replace(
            obs=learner.normalizers.obs(batch.obs),
            values=scale(batch.values),
            advantages=scale(batch.advantages),
            targets=scale(batch.targets),
        )
        if self.normalize_advantages:
            batch = batch.replace(advantages=standardize(batch.advantages, batch.valid))
        inputs = self.sequence_inputs(learner, batch.obs, batch.memory)
        clip, value_clip = (None if c is None else value_at(c, progress) for c in (self.clip, self.value_clip))

        def loss(params: PyTree) -> tuple[Array, Metrics]:
            distribution, values = self.forward(learner.spec, params, batch.obs, inputs)
            log_probs = distribution.log_prob(batch.actions)
            ratio = {"log_probs": log_probs, "old_log_probs": batch.log_probs}
            is_clipped = jnp.abs(jnp.expm1(log_probs - batch.log_probs)) > (jnp.inf if clip is None else clip)
            each = {
                "value_loss": losses.ppo_value(
                    values=values, targets=batch.targets, old_values=batch.values, clip=scale(value_clip)
                ),
                "entropy": distribution.entropy(),
                "approx_kl": losses.approx_kl(**ratio),
                "clip_fraction": jnp.float32(is_clipped),
            }
            if self.kl_coef is None or batch.distribution is None:
                each["policy_loss"] = losses.ppo_clip(**ratio, advantages=batch.advantages, clip=clip)
            else:
                kl, kl_coef = batch.distribution.kl(distribution), self.kl_coef * learner.kl_scale
                each["policy_loss"] = losses.ppo_kl_penalty(
                    **ratio, advantages=batch.advantages, kl=kl, kl_coef=kl_coef, clip=clip
                )
                each |= {"kl": kl, "kl_coef": jnp.full_like(kl, kl_coef)}

            mean = {name: masked_mean(x, batch.valid) for name, x in each.items()}
            term, extra = self.extra_terms(params, batch, distribution, log_probs, values)
            bonus = value_at(self.entropy_coef, progress) * mean["entropy"]
            return mean["policy_loss"] + self.value_coef * mean["value_loss"] - bonus + term, merge_metrics(
                mean, **extra
            )

        networks, step = self.minimize(learner, loss, progress)
        metrics = merge_metrics({"loss": step.loss, "grad_norm": step.grad_norm}, update=step.aux)
        return learner.replace(networks=networks), UpdateOutput(metrics=metrics)


def _explained_variance(data: PPOBatch) -> Array:
    """The share of the targets' variance that the critic predicted; 0 if they do not vary."""

    def mean(values: Array) -> Array:
        return parallel.mean(masked_mean(values, data.valid))

    unexplained, total = (mean(jnp.square(x - mean(x))) for x in (data.targets - data.values, data.targets))
    floor = 1e-12 * mean(jnp.square(data.targets)) + 1e-30  # Below this, they differ only by rounding.
    return jnp.where(total > floor, 1.0 - unexplained / jnp.maximum(total, floor), 0.0)

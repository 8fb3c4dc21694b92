"""Proximal policy optimisation."""

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, replay, returns
from jaxrl.agents.common import actor_critic, hyperparameters, recurrent
from jaxrl.agents.common.actor_critic import Learner, State
from jaxrl.agents.common.normalizers import update_normalizers
from jaxrl.agents.common.train_state import ExtraLoss, UpdateOutput, with_extra_metrics
from jaxrl.core import shards
from jaxrl.core.arrays import masked_mean, merge_axes, select
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.networks.torsos import Activation, Module
from jaxrl.schedules import Scheduled, value_at


class PPOBatch(Record):
    """A batch for PPO's update, as `PPO.make_batch` builds it. Every leaf is [B, ...], or with memory [T, B, ...].

    Attributes:
        obs: As the environment gave them.
        actions: As the policy's distribution drew them, before scaling and clipping: its `extras["sample"]`.
        log_probs: Of those actions, under the policy that acted.
        values: The critic's predictions at that time.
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


class PPO(Record):
    """PPO (Schulman et al., 2017), for any action space. `jaxrl train ppo --help` explains each setting."""

    learning_rate: Scheduled = 1e-3
    gamma: Scalar = 0.99
    gae_lambda: Scalar = 0.95
    rollout_length: int = static(default=128)
    epochs: int = static(default=10)
    minibatches: int = static(default=4)

    clip: Scheduled | None = 0.2
    value_clip: Scheduled | None = None
    target_kl: Scalar | None = None
    kl_coef: Scalar | None = None
    kl_penalty_target: Scalar | None = 0.01
    entropy_coef: Scheduled = 0.0
    value_coef: Scalar = 0.5
    normalize_advantages: bool = static(default=True)

    memory: hyperparameters.Cell | None = static(default=None)
    memory_size: int = static(default=64)
    feed_action: bool = static(default=False)
    feed_reward: bool = static(default=False)
    sequence_length: int = static(default=16)

    shared_network: bool = static(default=False)
    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="tanh")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = 0.5
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    init = actor_critic.init
    init_learner = actor_critic.init_learner
    policy = actor_critic.policy
    value = actor_critic.value
    end_episodes = actor_critic.end_episodes
    _per_device = actor_critic.per_device

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def learn(self, key: Key, state: State, rollout: Rollout, progress: Scalar) -> tuple[State, Metrics]:
        """Several epochs of minibatch updates. The metrics are means over the minibatches that were looked at."""
        data = self.make_batch(state.learner, rollout)
        *time, count = data.targets.shape
        size, remainder = divmod(count, self.minibatches)
        if remainder:
            whole = "num_envs * rollout_length" + " / sequence_length" * len(time)
            raise ValueError(f"minibatches ({self.minibatches}) must divide {whole} ({count}).")

        def step(carry: tuple[Learner, Array], batch: PPOBatch) -> tuple[tuple[Learner, Array], PyTree]:
            learner, going = carry
            updated, out = self.update(key, learner, batch, progress=progress)
            if self.target_kl is None and batch.valid is None:
                return (updated, going), (out.metrics, going, going)
            is_seen = going & (batch.valid is None or shards.anywhere(batch.valid.any()))
            if self.target_kl is not None:
                going &= ~(shards.mean(out.metrics["approx_kl"]) > 1.5 * self.target_kl)
            return (select(is_seen & going, updated, learner), going), (out.metrics, is_seen, is_seen & going)

        def epoch(carry: tuple[Learner, Array], key: Key) -> tuple[tuple[Learner, Array], PyTree]:
            return jax.lax.scan(step, carry, replay.minibatches(shards.own(key), data, size, axis=len(time)))

        begin = (state.learner, jnp.bool(True))
        (learner, _), (each, seen, applied) = jax.lax.scan(epoch, begin, jax.random.split(key, self.epochs))
        metrics = {name: masked_mean(values, seen) for name, values in each.items()}
        own = {"updates": jnp.float32(applied.sum()), "explained_variance": _explained_variance(data)}

        if self.kl_coef is not None and self.kl_penalty_target is not None:
            learner = self._adapt_kl(learner, data, self.kl_penalty_target)
        # Only now: the updates must see observations as the policy saw them, or the ratios would not start at 1.
        return State(learner=update_normalizers(self, learner, rollout)), with_extra_metrics(own, update=metrics)

    def make_batch(self, learner: Learner, rollout: Rollout) -> PPOBatch:
        """Estimate the advantages in a rollout of `policy(learner, explore=True)`.

        The batch is flattened to [T * B, ...], or with memory cut into sequences, which may span episodes.
        """
        rollout = actor_critic.mask_padding(rollout)
        values = self.value(learner, rollout)
        advantages = returns.gae(
            rewards=learner.normalizers.rewards(rollout.rewards),
            values=values,
            next_values=actor_critic.next_values(self, learner, rollout),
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
        return recurrent.cut(self, batch).replace(memory=recurrent.cut_memory(self, rollout))

    def update(
        self, key: Key, learner: Learner, batch: PPOBatch, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step on one minibatch."""
        if not isinstance(batch, PPOBatch):
            raise TypeError(f"batch must be a jaxrl.agents.PPOBatch, but is a {type(batch).__name__}.")
        if self.kl_coef is not None and batch.distribution is None:
            raise ValueError("kl_coef needs batch.distribution, the policy that acted.")
        if (self.memory is None) != (batch.memory is None):
            raise ValueError("batch.memory is for agents with memory, and they need it; use make_batch.")
        batch = batch.replace(obs=learner.normalizers.obs(batch.obs))
        if self.normalize_advantages:
            batch = batch.replace(advantages=actor_critic.standardized(batch.advantages, batch.valid))
        return actor_critic.descended(
            self, learner, lambda params: self._objective(params, learner, batch, progress), progress
        )

    def _objective(self, params: PyTree, learner: Learner, batch: PPOBatch, progress: Scalar) -> tuple[Array, Metrics]:
        distribution, values = self._forward(learner.spec, params, batch)
        log_probs = distribution.log_prob(batch.actions)
        clip, value_clip = (None if c is None else value_at(c, progress) for c in (self.clip, self.value_clip))
        ratio = {"log_probs": log_probs, "old_log_probs": batch.log_probs}
        each = {
            "value_loss": losses.ppo_value(
                values=values, targets=batch.targets, old_values=batch.values, clip=value_clip
            ),
            "entropy": distribution.entropy(),
            "approx_kl": losses.approx_kl(**ratio),
            "clip_fraction": jnp.float32(
                jnp.abs(jnp.expm1(log_probs - batch.log_probs)) > (jnp.inf if clip is None else clip)
            ),
        }
        if self.kl_coef is None or batch.distribution is None:
            each["policy_loss"] = losses.ppo_clip(**ratio, advantages=batch.advantages, clip=clip)
        else:
            kl, kl_coef = batch.distribution.kl(distribution), self.kl_coef * learner.kl_scale
            each["policy_loss"] = losses.ppo_kl_penalty(
                **ratio, advantages=batch.advantages, kl=kl, kl_coef=kl_coef, clip=clip
            )
            each |= {"kl": kl, "kl_coef": jnp.full_like(kl, kl_coef)}
        outputs = {"distribution": distribution, "log_probs": log_probs, "values": values}
        return actor_critic.total_loss(self, params, batch, each, outputs, progress)

    def _adapt_kl(self, learner: Learner, data: PPOBatch, target: Scalar) -> Learner:
        """Move the penalty's weight by how far the policy has come over the whole iteration."""
        assert data.distribution is not None
        now, _ = self._forward(
            learner.spec, learner.networks.params, data.replace(obs=learner.normalizers.obs(data.obs))
        )
        return actor_critic.with_adapted_kl(learner, masked_mean(data.distribution.kl(now), data.valid), target)

    def _forward(self, spec: Spec, params: PyTree, batch: PPOBatch) -> tuple[Distribution, Array]:
        return actor_critic.forward(self, spec, params, batch.obs, recurrent.resumed(batch.obs, batch.memory))


def _explained_variance(data: PPOBatch) -> Array:
    """The share of the targets' variance that the critic predicted; 0 if they do not vary."""

    def mean(values: Array) -> Array:
        return shards.mean(masked_mean(values, data.valid))

    unexplained, total = (mean(jnp.square(x - mean(x))) for x in (data.advantages, data.targets))
    return jnp.where(total > 1e-12, 1.0 - unexplained / jnp.maximum(total, 1e-12), 0.0)

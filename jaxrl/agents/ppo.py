"""Proximal policy optimisation."""

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, replay, returns
from jaxrl.agents import models, recurrence, settings, support
from jaxrl.agents.normalizers import Normalizers, update_normalizers, without_running_returns
from jaxrl.agents.policies import Draw, Mode, NetworkPolicy
from jaxrl.agents.updating import ExtraLoss, Trainable, UpdateOutput, extra_term, with_extra_metrics
from jaxrl.core.arrays import masked_mean, merge_axes, select
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.networks import heads
from jaxrl.networks.model import Model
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


class Learner(Record):
    spec: Spec = static()
    networks: Trainable  # By part: "actor", and "critic" unless the actor's network has both heads.
    normalizers: Normalizers
    kl_scale: Array


class State(Record):
    learner: Learner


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

    memory: settings.Cell | None = static(default=None)
    memory_size: int = static(default=64)
    feed_action: bool = static(default=False)
    feed_reward: bool = static(default=False)
    sequence_length: int = static(default=16)

    shared_network: bool = static(default=False)
    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="tanh")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: settings.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = 0.5
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    def __post_init__(self) -> None:
        settings.check(self)
        if self.shared_network and self.critic_only:
            raise ValueError("critic_only needs separate networks; turn shared_network off.")

    def init(self, key: Key, spec: Spec) -> State:
        """A new learner; PPO keeps nothing else."""
        return State(learner=self.init_learner(key, spec))

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimiser and the normalisers."""
        support.check(self, spec)
        parts = self._models(spec)
        keys = jax.random.split(key, len(parts))
        params = {part: model.init_params(key) for key, (part, model) in zip(keys, parts.items(), strict=True)}
        networks = Trainable.init(params, self.optimizer)
        return Learner(spec=spec, networks=networks, normalizers=Normalizers.init(self, spec), kl_scale=jnp.float32(1))

    def policy(self, learner: Learner, *, explore: bool) -> NetworkPolicy:
        """Draws from the actor's distribution, or takes its greedy action."""
        parts, params = self._models(learner.spec), learner.networks.params
        critics = (parts["critic"], (params["critic"],)) if explore and "critic" in parts else None
        return recurrence.policy(
            self, learner, Draw() if explore else Mode(), (parts["actor"], params["actor"]), critics
        )

    def value(self, learner: Learner, obs: PyTree) -> Array:
        """The critic's prediction. With memory, pass a `Rollout`."""
        return self._forward(learner.spec, learner.networks.params, *recurrence.inputs_of(self, learner, obs))[1]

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
            is_seen = going & (batch.valid is None or batch.valid.any())
            if self.target_kl is not None:
                going &= ~(out.metrics["approx_kl"] > 1.5 * self.target_kl)
            return (select(is_seen & going, updated, learner), going), (out.metrics, is_seen, is_seen & going)

        def epoch(carry: tuple[Learner, Array], key: Key) -> tuple[tuple[Learner, Array], PyTree]:
            return jax.lax.scan(step, carry, replay.minibatches(key, data, size, axis=len(time)))

        begin = (state.learner, jnp.bool(True))
        (learner, _), (each, seen, applied) = jax.lax.scan(epoch, begin, jax.random.split(key, self.epochs))
        metrics = {name: masked_mean(values, seen) for name, values in each.items()}
        own = {"updates": jnp.float32(applied.sum()), "explained_variance": _explained_variance(data)}

        if self.kl_coef is not None and self.kl_penalty_target is not None:
            learner = self._adapt_kl(learner, data, self.kl_penalty_target)
        # Only now: the updates must see observations as the policy saw them, or the ratios would not start at 1.
        return State(learner=update_normalizers(self, learner, rollout)), with_extra_metrics(own, update=metrics)

    def end_episodes(self, state: State) -> State:
        """Take the running episodes as cut short, since the next rollout begins new ones."""
        return State(learner=without_running_returns(state.learner))

    def make_batch(self, learner: Learner, rollout: Rollout) -> PPOBatch:
        """Estimate the advantages in a rollout of `policy(learner, explore=True)`.

        The batch is flattened to [T * B, ...], or with memory cut into sequences, which may span episodes.
        """
        rollout.checked_shape()
        if not isinstance(rollout.extras, dict) or not {"sample", "log_prob"} <= rollout.extras.keys():
            raise ValueError("rollout.extras must hold the extras of the exploring policy's decisions.")
        if rollout.valid is not None:
            # Filler steps may hold anything, and a NaN would get past a mask in the gradient.
            rollout = select(rollout.valid, rollout, _first_valid(rollout)).replace(valid=rollout.valid)
            rollout = rollout.replace(truncated=rollout.truncated | ~jnp.roll(rollout.valid, -1, axis=0))
        part = "actor" if self.shared_network else "critic"
        critic, params = self._models(learner.spec)[part], learner.networks.params[part]
        values, next_values = (
            self.value(learner, rollout),
            recurrence.run_on_successors(self, learner, critic, params, rollout),
        )
        advantages = returns.gae(
            rewards=learner.normalizers.rewards(rollout.rewards),
            values=values,
            next_values=next_values[1] if self.shared_network else next_values,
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
        return recurrence.cut(self, batch).replace(memory=recurrence.cut_memory(self, rollout))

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
            centred = batch.advantages - masked_mean(batch.advantages, batch.valid)
            batch = batch.replace(advantages=centred / (jnp.sqrt(masked_mean(centred**2, batch.valid)) + 1e-8))
        grads, metrics = jax.grad(self._objective, has_aux=True)(learner.networks.params, learner, batch, progress)
        rate = value_at(self.learning_rate, progress)
        networks, grad_norm = learner.networks.step(grads, self.optimizer, rate, self.max_grad_norm)
        metrics = with_extra_metrics({"grad_norm": grad_norm}, update=metrics)
        return learner.replace(networks=networks), UpdateOutput(metrics=metrics)

    def _objective(self, params: PyTree, learner: Learner, batch: PPOBatch, progress: Scalar) -> tuple[Array, Metrics]:
        distribution, values = self._forward(
            learner.spec, params, batch.obs, recurrence.resumed(batch.obs, batch.memory)
        )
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
        means = {name: masked_mean(values, batch.valid) for name, values in each.items()}

        actor_term, actor_extra = extra_term(
            self, "actor", params["actor"], batch, distribution=distribution, log_probs=log_probs
        )
        critic_term, critic_extra = extra_term(
            self, "critic", params.get("critic", params["actor"]), batch, values=values
        )
        bonus = value_at(self.entropy_coef, progress) * means["entropy"]
        loss = means["policy_loss"] + self.value_coef * means["value_loss"] - bonus + actor_term + critic_term
        return loss, with_extra_metrics(means | {"loss": loss}, actor=actor_extra, critic=critic_extra)

    def _adapt_kl(self, learner: Learner, data: PPOBatch, target: Scalar) -> Learner:
        """Move the penalty's weight by how far the policy has come over the whole iteration."""
        assert data.distribution is not None
        obs = learner.normalizers.obs(data.obs)
        now, _ = self._forward(learner.spec, learner.networks.params, obs, recurrence.resumed(obs, data.memory))
        kl = masked_mean(data.distribution.kl(now), data.valid)
        factor = jnp.select([kl > 2.0 * target, kl < 0.5 * target], [1.5, 0.5], 1.0)
        # Bounded, because a weight that has underflowed to 0 could never grow again.
        return learner.replace(kl_scale=jnp.clip(factor * learner.kl_scale, 1e-6, 1e6))

    def _forward(self, spec: Spec, params: PyTree, obs: PyTree, inputs: PyTree) -> tuple[Distribution, Array]:
        outputs = {part: model.run(params[part], inputs) for part, model in self._models(spec).items()}
        distribution, values = outputs["actor"] if self.shared_network else (outputs["actor"], outputs["critic"])
        return models.masked(spec, obs, distribution), values

    def _models(self, spec: Spec) -> dict[str, Model]:
        actor, critic = heads.ActionDistribution(spec=spec), heads.Value(gain=1.0)
        if self.shared_network:
            return {"actor": models.build(self, spec, (actor, critic), part="actor", orthogonal=True)}
        return {
            "actor": models.build(self, spec, actor, part="actor", orthogonal=True, withheld=self.critic_only),
            "critic": models.build(self, spec, critic, part="critic", orthogonal=True),
        }


def _first_valid(rollout: Rollout) -> Rollout:
    """A rollout that repeats this one's first valid step throughout."""
    index = jnp.asarray(rollout.valid).ravel().argmax()
    return jax.tree.map(lambda x: jnp.broadcast_to(merge_axes(x, 2)[index], x.shape), rollout)


def _explained_variance(data: PPOBatch) -> Array:
    """The share of the targets' variance that the critic predicted; 0 if they do not vary."""
    unexplained, total = (
        masked_mean(jnp.square(x - masked_mean(x, data.valid)), data.valid) for x in (data.advantages, data.targets)
    )
    return jnp.where(total > 1e-12, 1.0 - unexplained / jnp.maximum(total, 1e-12), 0.0)

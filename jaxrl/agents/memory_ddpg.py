"""Memory-state DDPG: the observation becomes (o, m) and the action (a, w), with m' = w and at first m = 0."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import exploration, losses, targets
from jaxrl.agents import memory_states, support
from jaxrl.agents.common import batches, hyperparameters, network_factory, off_policy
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
from jaxrl.agents.memory_states import WritingPolicy
from jaxrl.core import actions
from jaxrl.core.arrays import counted
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import MLP, Activation, Module
from jaxrl.replay import Sequences
from jaxrl.replay.samplers import Sampler, Uniform
from jaxrl.schedules import Scheduled, value_at

# The shares of (J, B + G) in each choice of loss.
_SHARES = {"policy": (1.0, 0.0), "bellman": (0.0, 1.0), "both": (1.0, 1.0)}


class Learner(Record):
    spec: Spec = static()
    policy: dict[str, TrainState]  # By optimiser. Each holds the "actor", the "writer" or both.
    critic: TrainState
    target: dict[str, PyTree]
    normalizers: Normalizers
    target_phase: Array
    progress: Array

    @property
    def weights(self) -> dict[str, PyTree]:
        parts = {part: params for group in self.policy.values() for part, params in group.params.items()}
        return parts | {"critic": self.critic.params}


class MemoryDDPGOutput(UpdateOutput):
    """Also, to be stored: the [T, B, M] `writes` of the unrolled policy, and the `gradients` at each step's memory."""

    writes: Array
    gradients: Array


class MemoryDDPG(Record):
    """Memory-state DDPG (after Zhang et al., 2016, and Heess et al., 2015), for a bounded `Box` of actions.

    The critic Q(o, m, a, w) learns from stored memories. The policy is unrolled over a window, and learns from
    J = -Q; from B, the Bellman error with its own memories; and from G, a saved gradient from beyond the window.
    `jaxrl train memoryddpg --help` explains each setting.
    """

    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None
    writer_learning_rate: Scheduled = 1e-5
    shared_optimizer: bool = static(default=False)
    l2_coef: Scalar | None = None
    writer_l2_coef: Scalar | None = None
    gamma: Scalar = 0.99
    noise: exploration.Noise = exploration.Gaussian(scale=0.1)
    write_noise: Scheduled = 0.0

    memory_size: int = static(default=16)
    sequence_length: int = static(default=16)
    actor_loss: str = static(default="policy")
    writer_loss: str = static(default="both")
    bellman_coef: Scalar = 10.0
    write_back: bool = static(default=True)
    saved_gradients: bool = static(default=True)
    last_step_only: bool = static(default=False)
    stored_first_memory: bool = static(default=True)
    refresh_period: int | None = static(default=None)
    validation_share: float = static(default=0.2)

    rollout_length: int = static(default=1)
    updates: int = static(default=1)
    batch_size: int = static(default=256)
    buffer_size: int = static(default=100_000)
    warmup_steps: int = static(default=1_000)
    sampler: Sampler = Uniform()
    tau: Scalar = 0.005
    target_period: int = 1
    huber_delta: Scalar | None = None

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="relu")
    network: Module | None = static(default=None)
    critic_only: tuple[str, ...] = static(default=())
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    init = memory_states.init
    store = memory_states.store
    learn = memory_states.learn
    end_episodes = memory_states.end_episodes
    for_replay = memory_states.for_replay
    sample_batch = memory_states.sample_batch
    _per_device = off_policy.per_device
    allows_policy_lag = True

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, their targets, the optimisers and the normalisers."""
        support.check(self, spec)
        a, m = actions.size(spec.action_space), self.memory_size
        sizes = zip(jax.random.split(key, 3), self._models(spec).items(), (m, a + m, m + a + m), strict=True)
        weights = {part: model.init_params(key, action_size=size) for key, (part, model), size in sizes}
        groups = [("actor", "writer")] if self.shared_optimizer else [("actor",), ("writer",)]
        rates = {"actor": off_policy.actor_learning_rate(self), "writer": self.writer_learning_rate}
        return Learner(
            spec=spec,
            policy={
                parts[0]: TrainState.init({p: weights[p] for p in parts}, self.optimizer, rates[parts[0]])
                for parts in groups
            },
            critic=TrainState.init(weights["critic"], self.optimizer, self.learning_rate),
            target=copy(weights),
            normalizers=Normalizers.init(self, spec),
            target_phase=jnp.int32(0),
            progress=jnp.float32(0),
        )

    def policy(self, learner: Learner, *, explore: bool) -> WritingPolicy:
        """The action head and the writer, with or without noise at the progress of the latest update."""
        greedy = self._policy(learner, learner.weights)
        noisy = Noisy(noise=self.noise, progress=learner.progress)
        return (
            greedy.replace(rule=noisy, write_noise=value_at(self.write_noise, learner.progress)) if explore else greedy
        )

    def value(self, learner: Learner, obs: Rollout) -> Array:
        """[T, B] the critic's value of the greedy action and write. As for any agent with memory, pass a `Rollout`."""
        if not isinstance(obs, Rollout):
            raise TypeError("with memory, an observation has no value alone; pass a Rollout of the exploring policy.")
        memory = self.for_replay(obs).obs["memory"]
        return self._greedy_value(learner, learner.weights, learner.normalizers.obs(obs.obs), memory)

    def update(
        self, key: Key, learner: Learner, batch: Sequences, *, progress: Scalar = 0.0
    ) -> tuple[Learner, MemoryDDPGOutput]:
        """One gradient step of the critic, then of the policy, on windows of rollouts that `for_replay` gave."""
        steps = self._prepare(learner, batch)
        (_, (td_error, metrics, critic_extra)), grads = jax.value_and_grad(self._critic_loss, has_aux=True)(
            learner.critic.params, learner, steps
        )
        critic, norm = learner.critic.step(
            grads, self.optimizer, value_at(self.learning_rate, progress), self.max_grad_norm
        )
        learner, metrics = learner.replace(critic=critic), metrics | {"critic_grad_norm": norm}

        # Zeros that are added to each step's memory, so that their gradient is the one at that memory.
        nudges = jnp.zeros_like(steps.memory["memory"][1:])
        weights = {part: learner.weights[part] for part in ("actor", "writer")}
        objective = functools.partial(self._policy_losses, learner=learner, steps=steps)
        both, pull, (writes, measured, actor_extra) = jax.vjp(objective, weights, nudges, has_aux=True)
        pulled = {
            choice: pull(jnp.array(_SHARES[choice], both.dtype))
            for choice in sorted({self.actor_loss, self.writer_loss})
        }
        grads = {"actor": pulled[self.actor_loss][0]["actor"], "writer": pulled[self.writer_loss][0]["writer"]}
        learner, norms = self._step_policy(learner, grads, progress)

        phase = tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=learner.weights, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        # Saved as the gradient of one window's summed loss, so that it does not depend on the rest of its batch.
        share = jnp.asarray(steps.weights)[..., None] / counted(jnp.asarray(steps.mask))
        return learner.replace(target=target, target_phase=phase, progress=jnp.float32(progress)), MemoryDDPGOutput(
            metrics=with_extra_metrics(metrics | measured | norms, actor=actor_extra, critic=critic_extra),
            priorities=steps.priorities(td_error),
            writes=writes,
            gradients=pulled[self.writer_loss][1] / jnp.where(share > 0, share, 1.0),
        )

    def _validate(self, learner: Learner, batch: Sequences) -> tuple[Metrics, Array]:
        """The losses on a batch, and the unrolled policy's writes."""
        steps = self._prepare(learner, batch)
        _, (_, metrics, _) = self._critic_loss(learner.critic.params, learner, steps)
        _, (writes, measured, _) = self._policy_losses(learner.weights, 0 * steps.memory["memory"][1:], learner, steps)
        return {"critic_loss": metrics["critic_loss"]} | {
            name: measured[name] for name in ("actor_loss", "bellman_loss")
        }, writes

    def _prepare(self, learner: Learner, batch: Sequences) -> Batch:
        """`memory` has the T + 1 stored memories and gradients."""
        if (
            not isinstance(batch, Sequences)
            or not isinstance(batch.obs, dict)
            or "gradient" not in batch.obs
            or batch.burn_in
        ):
            raise TypeError("batch must be jaxrl.replay.Sequences of rollouts from for_replay, with no burn-in.")
        steps, _ = batches.of_sequences(learner, batch.replace(obs=batch.obs["obs"]), gamma=self.gamma, n_step=1)
        return steps.replace(memory={name: jnp.asarray(batch.obs[name]) for name in ("memory", "gradient")})

    def _critic_loss(self, params: PyTree, learner: Learner, steps: Batch) -> tuple[Array, Any]:
        stored = steps.memory["memory"]
        q_values = self._q(learner, params, steps.obs, stored[:-1], steps.actions, stored[1:])[None]
        next_q = self._greedy_value(learner, learner.target, steps.next_obs, stored[1:])[None]
        td = losses.ddpg_critic(
            q_values=q_values,
            rewards=steps.rewards,
            discounts=steps.discounts,
            next_target_q_values=next_q,
            huber_delta=self.huber_delta,
        )
        term, extra = extra_term(self, "critic", params, steps, q_values=q_values)
        loss = steps.weighted_mean(td.loss) + kernel_penalty(params, self.l2_coef) + term
        return loss, (td.td_error, {"critic_loss": loss, "q_value": steps.mean(q_values)}, extra)

    def _policy_losses(self, weights: PyTree, nudges: Array, learner: Learner, steps: Batch) -> tuple[Array, Any]:
        """(J, B + G). The critic's weights are not among those that they are differentiated for."""
        policy, critic, mask = self._policy(learner, weights), learner.critic.params, jnp.asarray(steps.mask)

        def unroll(memory: Array, given: PyTree) -> tuple[Array, Any]:
            memory += given[1]
            action, write = policy.step(given[0], memory)
            return write, (memory, action, write)

        begin = steps.memory["memory"][0] * float(self.stored_first_memory)
        _, (memories, chosen, writes) = jax.lax.scan(unroll, begin, (steps.obs, nudges))
        is_last = mask & (jnp.arange(len(mask))[:, None] == mask.sum(0, keepdims=True) - 1)

        seen = (
            jnp.where(is_last[..., None], memories, jax.lax.stop_gradient(memories))
            if self.last_step_only
            else memories
        )
        q_values = self._q(learner, critic, steps.obs, seen, chosen, writes)
        term, extra = extra_term(self, "actor", weights, steps, actions=chosen, writes=writes, q_values=q_values)
        j = steps.weighted_mean(losses.ddpg_actor(q_values=q_values)) + term
        errors = losses.memory_bellman(
            q_values=self._q(learner, critic, steps.obs, memories, steps.actions, writes),
            rewards=steps.rewards,
            discounts=steps.discounts,
            next_target_q_values=self._greedy_value(
                learner, learner.target, steps.next_obs, jax.lax.stop_gradient(writes)
            ),
        )
        b = self.bellman_coef * steps.weighted_mean(errors)
        saved = losses.memory_saved_gradient(writes=writes, gradients=steps.memory["gradient"][1:])
        g = steps.weighted_mean(jnp.where(is_last & self.saved_gradients, saved, 0.0))
        return jnp.stack([j, b + g]), (writes, {"actor_loss": j, "bellman_loss": b, "saved_gradient_loss": g}, extra)

    def _step_policy(self, learner: Learner, grads: PyTree, progress: Scalar) -> tuple[Learner, Metrics]:
        own = {
            "actor": (off_policy.actor_learning_rate(self), self.l2_coef),
            "writer": (self.writer_learning_rate, self.writer_l2_coef),
        }
        groups, norms = {}, {}
        for name, group in learner.policy.items():
            rate, l2_coef = own[name]
            total = optax.tree.add(
                {part: grads[part] for part in group.params}, jax.grad(kernel_penalty)(group.params, l2_coef)
            )
            groups[name], norms[f"{name}_grad_norm"] = group.step(
                total, self.optimizer, value_at(rate, progress), self.max_grad_norm
            )
        return learner.replace(policy=groups), norms

    def _greedy_value(self, learner: Learner, weights: PyTree, obs: PyTree, memory: Array) -> Array:
        return self._q(learner, weights["critic"], obs, memory, *self._policy(learner, weights).step(obs, memory))

    def _q(self, learner: Learner, params: PyTree, obs: PyTree, memory: Array, action: Array, write: Array) -> Array:
        return self._models(learner.spec)["critic"].run(params, obs, jnp.concatenate([memory, action, write], axis=-1))

    def _policy(self, learner: Learner, weights: PyTree) -> WritingPolicy:
        parts = self._models(learner.spec)
        return WritingPolicy(
            model=parts["actor"],
            params=weights["actor"],
            writer=parts["writer"],
            writer_params=weights["writer"],
            obs_stats=learner.normalizers.obs_stats,
            rule=Direct(),
            write_noise=None,
            size=self.memory_size,
        )

    def _models(self, spec: Spec) -> dict[str, Model]:
        action, write = heads.Action(size=actions.size(spec.action_space)), heads.Write(size=self.memory_size)
        return {
            "actor": network_factory.build(self, spec, action, part="actor", withheld=self.critic_only),
            "writer": network_factory.build(self, spec, write, part="actor", withheld=self.critic_only).clone(
                mlp=MLP(hidden=())
            ),
            "critic": network_factory.build(self, spec, heads.Value(), part="critic"),
        }

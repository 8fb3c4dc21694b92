"""Asynchronous PPO."""

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, replay, returns, targets
from jaxrl.agents.common import actor_critic, hyperparameters, recurrent
from jaxrl.agents.common.actor_critic import Learner, State
from jaxrl.agents.common.normalizers import update_normalizers
from jaxrl.agents.common.train_state import ExtraLoss, UpdateOutput, copy, tick
from jaxrl.core import shards
from jaxrl.core.arrays import masked_mean
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks.torsos import Activation, Module
from jaxrl.schedules import Scheduled, value_at


class APPO(Record):
    """PPO for rollouts of an older policy (Luo et al., 2020), for any action space.

    V-trace corrects the returns toward a lagged target policy, and the clipped surrogate keeps the actor near that.
    `jaxrl train appo --help` explains each setting.
    """

    learning_rate: Scheduled = 1e-3
    gamma: Scalar = 0.99
    gae_lambda: Scalar = 0.95
    rollout_length: int = static(default=32)
    epochs: int = static(default=4)
    minibatches: int = static(default=1)

    clip: Scheduled | None = 0.2
    max_ratio: Scalar = 2.0
    max_rho: Scalar = 1.0
    tau: Scalar = 1.0
    target_period: int = 4
    kl_coef: Scalar | None = None
    kl_penalty_target: Scalar | None = 0.01
    entropy_coef: Scheduled = 0.0
    value_coef: Scalar = 0.5
    normalize_advantages: bool = static(default=True)

    memory: hyperparameters.Cell | None = static(default=None)
    memory_size: int = static(default=64)
    feed_action: bool = static(default=False)
    feed_reward: bool = static(default=False)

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
    policy = actor_critic.policy
    value = actor_critic.value
    end_episodes = actor_critic.end_episodes
    _per_device = actor_critic.per_device
    allows_policy_lag = True

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the actor's lagged copy, the optimiser and the normalisers."""
        learner = actor_critic.init_learner(self, key, spec)
        return learner.replace(target=copy(learner.networks.params["actor"]), target_phase=jnp.int32(0))

    def learn(self, key: Key, state: State, rollout: Rollout, progress: Scalar) -> tuple[State, Metrics]:
        """Several epochs of updates, each on the whole rollouts of some environments. The metrics are their means."""
        size, remainder = divmod(rollout.rewards.shape[1], self.minibatches)
        if remainder:
            raise ValueError(f"minibatches ({self.minibatches}) must divide num_envs ({rollout.rewards.shape[1]}).")
        data = actor_critic.mask_padding(rollout).replace(info=None)

        def step(learner: Learner, batch: Rollout) -> tuple[Learner, Metrics]:
            learner, out = self.update(key, learner, batch, progress=progress)
            return learner, out.metrics

        def epoch(learner: Learner, key: Key) -> tuple[Learner, Metrics]:
            return jax.lax.scan(step, learner, replay.minibatches(shards.own(key), data, size, axis=1))

        learner, each = jax.lax.scan(epoch, state.learner, jax.random.split(key, self.epochs))
        if self.kl_coef is not None and self.kl_penalty_target is not None:
            learner = actor_critic.with_adapted_kl(learner, each["kl"][-1].mean(), self.kl_penalty_target)
        return State(learner=update_normalizers(self, learner, rollout)), jax.tree.map(jnp.mean, each)

    def update(
        self, key: Key, learner: Learner, batch: Rollout, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step on a rollout of any recent exploring policy, and a target sync if one is due."""
        if not isinstance(batch, Rollout):
            raise TypeError(f"batch must be a jaxrl.Rollout, but is a {type(batch).__name__}.")
        batch = actor_critic.mask_padding(batch)
        (obs, inputs), taken, behaviour = (
            recurrent.inputs_of(self, learner, batch),
            batch.extras["sample"],
            batch.extras["log_prob"],
        )
        lagged, _ = actor_critic.forward(
            self, learner.spec, learner.networks.params | {"actor": learner.target}, obs, inputs
        )
        log_ratios, next_values = lagged.log_prob(taken) - behaviour, actor_critic.next_values(self, learner, batch)
        ratios = jnp.exp(jnp.minimum(log_ratios, 20.0))

        def objective(params: PyTree) -> tuple[Array, Metrics]:
            distribution, values = actor_critic.forward(self, learner.spec, params, obs, inputs)
            trace = returns.vtrace(
                rewards=learner.normalizers.rewards(batch.rewards),
                values=jax.lax.stop_gradient(values),
                next_values=next_values,
                terminated=batch.terminated,
                truncated=batch.truncated,
                log_ratios=log_ratios,
                gamma=self.gamma,
                gae_lambda=self.gae_lambda,
                max_rho=self.max_rho,
            )
            log_probs, advantages = distribution.log_prob(taken), trace.advantages
            each = {
                "policy_loss": losses.appo_clip(
                    log_probs=log_probs,
                    behavior_log_probs=behaviour,
                    target_log_probs=behaviour + log_ratios,
                    advantages=actor_critic.standardized(advantages, batch.valid)
                    if self.normalize_advantages
                    else advantages,
                    clip=None if self.clip is None else value_at(self.clip, progress),
                    max_ratio=self.max_ratio,
                ),
                "value_loss": losses.ppo_value(values=values, targets=trace.targets),
                "entropy": distribution.entropy(),
                "kl": lagged.kl(distribution),
                "importance_mean": ratios,
                "importance_variance": jnp.square(ratios - shards.mean(masked_mean(ratios, batch.valid))),
            }
            if self.kl_coef is not None:
                each["kl_coef"] = jnp.full_like(values, self.kl_coef * learner.kl_scale)
                each["policy_loss"] += each["kl_coef"] * each["kl"]
            outputs = {"distribution": distribution, "log_probs": log_probs, "values": values}
            return actor_critic.total_loss(self, params, batch.replace(obs=obs), each, outputs, progress)

        learner, out = actor_critic.descended(self, learner, objective, progress)
        phase, online = tick(jnp.asarray(learner.target_phase), self.target_period), learner.networks.params["actor"]
        target = targets.sync(online=online, target=learner.target, tau=self.tau, step=phase, period=self.target_period)
        return learner.replace(target=target, target_phase=phase), out

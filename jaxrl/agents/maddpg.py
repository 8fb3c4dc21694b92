"""Multi-agent DDPG."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete

from jaxrl import exploration, losses, targets
from jaxrl.agents import support
from jaxrl.agents.common import batches, hyperparameters, network_factory, off_policy
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.policies import Direct, Mode, NetworkPolicy, Noisy, Sample
from jaxrl.agents.common.train_state import (
    ExtraLoss,
    TrainState,
    UpdateOutput,
    copy,
    extra_term,
    tick,
    with_extra_metrics,
)
from jaxrl.agents.team_policy import TeamPolicy
from jaxrl.core import actions, shards, teams
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import Activation, Module
from jaxrl.replay import Transitions
from jaxrl.replay.samplers import Sampler, Uniform
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    actors: TrainState  # By member.
    critics: TrainState  # In the members' order.
    target: dict[str, PyTree]
    normalizers: Normalizers
    target_phase: Array
    progress: Array


class MADDPG(Record):
    """MADDPG (Lowe et al., 2017), for a team whose members each have `Discrete` actions or a bounded `Box`.

    Each member has an actor that sees its own observation, and a critic of its own reward that sees every observation
    and action. `jaxrl train maddpg --help` explains each setting.
    """

    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None
    gamma: Scalar = 0.95
    noise: exploration.Noise = exploration.Gaussian(scale=0.2)
    gumbel_temperature: Scalar = 1.0
    logit_l2_coef: Scalar = 1e-3

    rollout_length: int = static(default=1)
    updates: int = static(default=1)
    batch_size: int = static(default=256)
    buffer_size: int = static(default=200_000)
    warmup_steps: int = static(default=1_000)
    n_step: int = static(default=1)
    sampler: Sampler = Uniform()
    tau: Scalar = 0.01
    target_period: int = 1
    huber_delta: Scalar | None = None

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="relu")
    network: Module | None = static(default=None)
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    learn = off_policy.learn
    end_episodes = off_policy.end_episodes
    sample_batch = off_policy.sample_batch
    _per_device = off_policy.per_device
    allows_policy_lag = True
    memory = None

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    def init(self, key: Key, spec: Spec) -> off_policy.State:
        """A new learner, and an empty buffer with room for each member's reward."""
        rewards = dict.fromkeys(teams.members(spec.action_space), jnp.float32(0))
        return off_policy.init_keeping(self, key, spec, member_rewards=rewards)

    def store(self, state: off_policy.State, rollout: Rollout) -> off_policy.State:
        """Take a rollout into the buffer and the normalisers, without learning from it."""
        # The reward normaliser follows this. The sum would not do: in a zero-sum game it is always 0.
        typical = jnp.abs(_each_reward(rollout)).mean(0)
        return off_policy.store(self, state, rollout.replace(rewards=typical))

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, their targets, the optimisers and the normalisers."""
        support.check(self, spec)
        members = self._actors(spec)
        critic_key, *keys = jax.random.split(key, 1 + len(members))
        actors = {name: model.init_params(key) for key, (name, model) in zip(keys, members.items(), strict=True)}
        size = actions.feature_size(spec.action_space)
        critics = network_factory.init_critics(critic_key, self._critic(spec), len(members), action_size=size)
        return Learner(
            spec=spec,
            actors=TrainState.init(actors, self.optimizer, off_policy.actor_learning_rate(self)),
            critics=TrainState.init(critics, self.optimizer, self.learning_rate),
            target=copy({"actors": actors, "critics": critics}),
            normalizers=Normalizers.init(self, spec),
            target_phase=jnp.int32(0),
            progress=jnp.float32(0),
        )

    def policy(self, learner: Learner, *, explore: bool) -> TeamPolicy:
        """To explore, discrete actors draw from their softmax, and continuous ones add noise."""
        stats, noisy = learner.normalizers.obs_stats, Noisy(noise=self.noise, progress=learner.progress)

        def own(name: str, model: Model) -> NetworkPolicy:
            greedy, exploring = (Mode(), Sample()) if _is_discrete(model) else (Direct(), noisy)
            seen = stats and stats.replace(mean=stats.mean[name], variance=stats.variance[name])
            params = learner.actors.params[name]
            return NetworkPolicy(model=model, params=params, obs_stats=seen, rule=exploring if explore else greedy)

        members = {name: own(name, model) for name, model in self._actors(learner.spec).items()}
        return TeamPolicy(spec=learner.spec, members=members)

    def value(self, learner: Learner, obs: PyTree) -> dict[str, Array]:
        """What each member expects if all take their greedy actions."""
        chosen = actions.features(learner.spec.action_space, self.policy(learner, explore=False)(obs))
        seen = learner.normalizers.obs(obs)
        values = network_factory.run_critics(self._critic(learner.spec), learner.critics.params, seen, chosen)
        return dict(zip(teams.members(learner.spec.action_space), values, strict=True))

    def update(
        self, key: Key, learner: Learner, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step of all critics, then one of all actors, and a target sync if one is due."""
        (critic_key, actor_key), seen = jax.random.split(key), batches.prepare(self, learner, batch)
        space: Any = learner.spec.action_space
        taken = {name: actions.features(space[name], batch.actions[name]) for name in teams.members(space)}
        learner, td_error, critic_metrics, critic_extra = self._update_critics(
            critic_key, learner, seen, taken, progress
        )
        learner, actor_metrics, actor_extra = self._update_actors(actor_key, learner, seen, taken, progress)

        phase = tick(learner.target_phase, self.target_period)
        online = {"actors": learner.actors.params, "critics": learner.critics.params}
        target = targets.sync(online=online, target=learner.target, tau=self.tau, step=phase, period=self.target_period)
        learner = learner.replace(target=target, target_phase=phase, progress=jnp.float32(progress))
        metrics = with_extra_metrics(critic_metrics | actor_metrics, actor=actor_extra, critic=critic_extra)
        return learner, UpdateOutput(metrics=metrics, priorities=seen.priorities(td_error))

    def _update_critics(
        self, key: Key, learner: Learner, batch: Batch, taken: dict[str, Array], progress: Scalar
    ) -> tuple[Learner, Array, Metrics, Metrics]:
        critic, rewards = self._critic(learner.spec), _each_reward(batch)
        following, _ = self._sample_actions(key, learner.spec, learner.target["actors"], batch.next_obs)
        next_q = network_factory.run_critics(critic, learner.target["critics"], batch.next_obs, _joined(following))

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            q_values = network_factory.run_critics(critic, params, batch.obs, _joined(taken))
            td = losses.ddpg_critic(
                q_values=q_values[None],
                rewards=rewards,
                discounts=jnp.broadcast_to(batch.discounts, rewards.shape),
                next_target_q_values=next_q[None],
                huber_delta=self.huber_delta,
            )
            term, extra = extra_term(self, "critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        (loss, (td_error, q_values, extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critics.params)
        rate = value_at(self.learning_rate, progress)
        critics, grad_norm = learner.critics.step(grads, self.optimizer, rate, self.max_grad_norm)
        metrics = {"critic_loss": loss, "q_value": batch.mean(q_values), "critic_grad_norm": grad_norm}
        return learner.replace(critics=critics), td_error, metrics, extra

    def _update_actors(
        self, key: Key, learner: Learner, batch: Batch, taken: dict[str, Array], progress: Scalar
    ) -> tuple[Learner, Metrics, Metrics]:
        def objective(params: PyTree) -> tuple[Array, Metrics]:
            chosen, squared_logits = self._sample_actions(key, learner.spec, params, batch.obs)
            # Each member changes its own action only. The others do as they did.
            q_values = jnp.stack(
                [
                    self._critic(learner.spec).run(critic, batch.obs, _joined(taken | {name: chosen[name]}))
                    for name, critic in zip(taken, learner.critics.params, strict=True)
                ]
            )
            term, extra = extra_term(self, "actor", params, batch, actions=chosen, q_values=q_values)
            each = losses.ddpg_actor(q_values=q_values).sum(0) + self.logit_l2_coef * squared_logits
            return batch.weighted_mean(each) + term, extra

        (loss, extra), grads = jax.value_and_grad(objective, has_aux=True)(learner.actors.params)
        rate = value_at(off_policy.actor_learning_rate(self), progress)
        actors, grad_norm = learner.actors.step(grads, self.optimizer, rate, self.max_grad_norm)
        return learner.replace(actors=actors), {"actor_loss": loss, "actor_grad_norm": grad_norm}, extra

    def _sample_actions(self, key: Key, spec: Spec, params: PyTree, obs: PyTree) -> tuple[dict[str, Array], Scalar]:
        """Each member's action as the critics take it, and the discrete members' mean squared logits, summed."""
        chosen, squared_logits = {}, jnp.float32(0)
        for index, (name, model) in enumerate(self._actors(spec).items()):
            chosen[name] = output = model.run(params[name], obs[name])
            if _is_discrete(model):
                squared_logits += jnp.square(output.logits).mean(-1)
                own = jax.random.fold_in(key, index)
                chosen[name] = shards.drawn(
                    lambda whole, key=own: whole.gumbel_softmax(key, temperature=self.gumbel_temperature),  # type: ignore[misc]
                    network_factory.masked(model.spec, obs[name], output),
                    axis=0,
                )
        return chosen, squared_logits

    def _actors(self, spec: Spec) -> dict[str, Model]:
        def build(own: Spec) -> Model:
            discrete = isinstance(own.action_space, Discrete)
            head = heads.ActionDistribution(spec=own) if discrete else heads.Action(size=actions.size(own.action_space))
            return network_factory.build(self, own, head, part="actor")

        return {name: build(own) for name, own in teams.member_specs(spec).items()}

    def _critic(self, spec: Spec) -> Model:
        return network_factory.build(self, spec, heads.Value(), part="critic")


def _is_discrete(actor: Model) -> bool:
    return isinstance(actor.spec.action_space, Discrete)


def _joined(each: dict[str, Array]) -> Array:
    return jnp.concatenate(jax.tree.leaves(each), axis=-1)


def _each_reward(steps: Rollout | Transitions) -> Array:
    if steps.member_rewards is None:
        raise ValueError(
            "MADDPG needs a reward for each member: a dict from the environment's step, or member_rewards. Recorded "
            "episodes, and with_reward, give one for the whole team."
        )
    return jnp.stack(jax.tree.leaves(steps.member_rewards))

"""Model-agnostic meta-learning, for policies."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxrl import losses, returns
from jaxrl.agents import support
from jaxrl.agents.common import actor_critic, hyperparameters, network_factory
from jaxrl.agents.common.actor_critic import State
from jaxrl.agents.common.normalizers import Normalizers, update_normalizers
from jaxrl.agents.common.policies import Mode, NetworkPolicy, Sample
from jaxrl.agents.common.train_state import ExtraLoss, TrainState, UpdateOutput, extra_term, with_extra_metrics
from jaxrl.core import shards
from jaxrl.core.arrays import merge_axes
from jaxrl.core.protocols import IterateOutput, TaskFamily
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import Activation, Module
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    actor: TrainState
    normalizers: Normalizers


class MAML(Record):
    """MAML (Finn et al., 2017): a policy that a few policy-gradient steps adapt to any task of a family.

    It has no critic. Each rollout begins new episodes, and an action's advantage is its return within the rollout less
    the mean over the task's instances at that time. So `rollout_length` should span an episode.
    `jaxrl train maml --help` explains each setting, and `jaxrl.adapt` takes the steps on a new task.
    """

    learning_rate: Scheduled = 3e-3
    gamma: Scalar = 0.9
    tasks: int = static(default=16)
    inner_steps: int = static(default=1)
    inner_learning_rate: Scalar = 0.1
    normalize_advantages: bool = static(default=False)
    rollout_length: int = static(default=100)
    epochs: int = static(default=2)
    clip: Scheduled | None = 0.2
    entropy_coef: Scheduled = 0.0

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="tanh")
    network: Module | None = static(default=None)
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = 0.5
    normalize_observations: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    init = actor_critic.init

    def __post_init__(self) -> None:
        hyperparameters.check(self)

    @property
    def rollouts(self) -> int:
        """One for each inner step, and one to judge their result."""
        return self.inner_steps + 1

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimiser and the normaliser."""
        support.check(self, spec)
        actor = TrainState.init(self._actor(spec).init_params(key), self.optimizer, self.learning_rate)
        return Learner(spec=spec, actor=actor, normalizers=Normalizers.init(self, spec))

    def policy(self, learner: Learner, *, explore: bool) -> NetworkPolicy:
        """The policy before any adaptation."""
        model, stats = self._actor(learner.spec), learner.normalizers.obs_stats
        return NetworkPolicy(
            model=model, params=learner.actor.params, obs_stats=stats, rule=Sample() if explore else Mode()
        )

    def _per_device(self, devices: int) -> "MAML":
        """The agent that each of several devices runs, with its share of the tasks."""
        if self.tasks % devices:
            raise ValueError(f"the {devices} devices must divide tasks, {self.tasks}.")
        return self.replace(tasks=self.tasks // devices)

    def iterate(self, key: Key, state: State, tasks: TaskFamily, progress: Scalar) -> IterateOutput:
        """Draw tasks and adapt to each; then `epochs` steps toward weights that adapt better."""
        num_envs, remainder = divmod(tasks.num_envs, self.tasks)
        if remainder or num_envs < 2:
            raise ValueError(
                f"num_envs is {tasks.num_envs}, but each of the {self.tasks} tasks needs the same number, and at least "
                f"2; try {self.tasks * max(num_envs, 10)}."
            )

        def try_task(key: Key) -> tuple[list[Rollout], Metrics]:
            draw_key, *keys = jax.random.split(key, 1 + self.rollouts)
            task, learner, rollouts = tasks.draw(draw_key), state.learner, list[Rollout]()
            for key in keys:
                learner = self.inner_update(learner, rollouts[-1]) if rollouts else learner
                policy = self.policy(learner, explore=True)
                rollout, episodes = tasks.collect(key, task, policy, num_envs=num_envs, length=self.rollout_length)
                rollouts.append(rollout)
            return rollouts, episodes

        batch, episodes = jax.vmap(try_task)(jax.random.split(shards.own(key), self.tasks))
        learner, each = jax.lax.scan(
            lambda learner, _: self.update(key, learner, batch, progress=progress), state.learner, length=self.epochs
        )
        own = {"return_before": _first_return(batch[0]), "return_after": _first_return(batch[-1])}
        metrics = with_extra_metrics(own, update=jax.tree.map(jnp.mean, each.metrics))

        # From [tasks, T, B] each, to one of [rollouts * T, tasks * B].
        whole = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1).swapaxes(0, 1), *batch)
        whole = jax.vmap(functools.partial(merge_axes, axes=2))(whole)
        state = State(learner=update_normalizers(self, learner, whole))
        return IterateOutput(state=state, metrics=metrics, rollout=whole, episode_metrics=episodes)

    def inner_update(self, learner: Learner, rollout: Rollout) -> Learner:
        """One inner step, on the exploring policy's rollout of one task. It can be differentiated."""
        advantages = self._advantages(rollout, normalize=self.normalize_advantages)

        def objective(params: PyTree) -> Array:
            each, _ = self._surrogate(_with_weights(learner, params), rollout, advantages, clip=None)
            return each["policy_loss"].mean()

        grads = jax.grad(objective)(params := learner.actor.params)
        return _with_weights(learner, optax.apply_updates(params, optax.tree.scale(-self.inner_learning_rate, grads)))

    def update(
        self, key: Key, learner: Learner, batch: list[Rollout], *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One step on PPO's loss of the last rollout, through the inner steps on those before it.

        Args:
            batch: `inner_steps` + 1 rollouts, with leaves [tasks, T, B, ...].
        """
        if not isinstance(batch, list | tuple) or len(batch) != self.rollouts:
            raise ValueError(f"batch must be a list of inner_steps + 1 = {self.rollouts} rollouts.")
        clip = None if self.clip is None else value_at(self.clip, progress)

        def objective(params: PyTree) -> tuple[Array, Metrics]:
            def after_adapting(rollouts: list[Rollout]) -> tuple[Metrics, Distribution]:
                adapted = functools.reduce(self.inner_update, rollouts[:-1], _with_weights(learner, params))
                return self._surrogate(adapted, rollouts[-1], self._advantages(rollouts[-1], normalize=True), clip)

            each, distribution = jax.vmap(after_adapting)(batch)
            means = jax.tree.map(jnp.mean, each)
            term, extra = extra_term(self, "actor", params, batch, distribution=distribution)
            loss = means["policy_loss"] - value_at(self.entropy_coef, progress) * means["entropy"] + term
            return loss, with_extra_metrics(means | {"loss": loss}, actor=extra)

        grads, metrics = jax.grad(objective, has_aux=True)(learner.actor.params)
        rate = value_at(self.learning_rate, progress)
        actor, grad_norm = learner.actor.step(grads, self.optimizer, rate, self.max_grad_norm)
        metrics = with_extra_metrics({"grad_norm": grad_norm}, update=metrics)
        return learner.replace(actor=actor), UpdateOutput(metrics=metrics)

    def _surrogate(
        self, learner: Learner, rollout: Rollout, advantages: Array, clip: Scalar | None
    ) -> tuple[Metrics, Distribution]:
        """With the ratio, and not the log-probability, so that it stays right once the weights have moved."""
        rollout = actor_critic.mask_padding(rollout)
        obs = learner.normalizers.obs(rollout.obs)
        distribution = network_factory.masked(
            learner.spec, obs, self._actor(learner.spec).run(learner.actor.params, obs)
        )
        ratio = {
            "log_probs": distribution.log_prob(rollout.extras["sample"]),
            "old_log_probs": rollout.extras["log_prob"],
        }
        each = {
            "policy_loss": losses.ppo_clip(**ratio, advantages=advantages, clip=clip),
            "approx_kl": losses.approx_kl(**ratio),
            "entropy": distribution.entropy(),
        }
        return each, distribution

    def _advantages(self, rollout: Rollout, *, normalize: bool) -> Array:
        if rollout.rewards.shape[1] < 2 or rollout.valid is not None:
            raise ValueError(
                "MAML compares a task's instances step by step, so it needs at least 2, of a JAX environment."
            )
        totals = returns.discounted(
            rewards=rollout.rewards, terminated=rollout.terminated, truncated=rollout.truncated, gamma=self.gamma
        )
        centred = totals - totals.mean(1, keepdims=True)
        # Equal returns differ from their mean by rounding, which must not be scaled up.
        return centred / (centred.std() + 1e-5 * jnp.abs(totals).mean() + 1e-8) if normalize else centred

    def _actor(self, spec: Spec) -> Model:
        return network_factory.build(self, spec, heads.ActionDistribution(spec=spec), part="actor", orthogonal=True)


def _with_weights(learner: Learner, params: PyTree) -> Learner:
    return learner.replace(actor=learner.actor.replace(params=params))


def _first_return(rollouts: Rollout) -> Array:
    """The mean return of each instance's first episode, as far as it came."""
    is_first = jax.vmap(lambda rollout: rollout.episode_ids == 0)(rollouts)
    return jnp.where(is_first, rollouts.rewards, 0.0).sum(1).mean()

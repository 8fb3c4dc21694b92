"""Dynamics-aware discovery of skills."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box
from jax.tree_util import Partial

from jaxrl import exploration, losses, normalize
from jaxrl.agents import planning, sac, support
from jaxrl.agents.common import batches, hyperparameters, off_policy
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.train_state import ExtraLoss, TrainState, UpdateOutput, with_extra_metrics
from jaxrl.agents.sac import SAC
from jaxrl.agents.skills import Dynamics, SkillPolicy, Skills
from jaxrl.core import shards, spaces
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, ArrayLike, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import MLP, Activation, Module
from jaxrl.replay import Transitions
from jaxrl.replay.samplers import Sampler, Uniform
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    sac: sac.Learner
    dynamics: TrainState
    dynamics_stats: normalize.Stats
    normalizers: Normalizers


class DADS(Record):
    """DADS (Sharma et al., 2020), off-policy: SAC learns skills whose effects a model can predict and tell apart.

    It never uses the task's reward. `jaxrl train dads --help` explains each setting.
    """

    skills: int = static(default=4)
    continuous_skills: bool = static(default=False)
    skill_features: tuple[int, ...] = static(default=())
    relative_skills: bool = static(default=False)
    other_skills: int = static(default=15)
    components: int = static(default=4)
    max_ratio: Scalar = 10.0

    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None
    gamma: Scalar = 0.9
    critics: int = static(default=2)
    alpha: Scalar = 0.1
    learn_alpha: bool = static(default=False)
    target_entropy: Scalar | None = None

    rollout_length: int = static(default=1)
    updates: int = static(default=1)
    batch_size: int = static(default=128)
    buffer_size: int = static(default=20_000)
    warmup_steps: int = static(default=1_000)
    sampler: Sampler = Uniform()
    tau: Scalar = 0.02
    target_period: int = 1
    huber_delta: Scalar | None = None

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="relu")
    network: Module | None = static(default=None)
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = None
    normalize_observations: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    learn = off_policy.learn
    end_episodes = off_policy.end_episodes
    sample_batch = off_policy.sample_batch
    _per_device = off_policy.per_device
    allows_policy_lag = True
    memory = None
    n_step = 1

    def __post_init__(self) -> None:
        hyperparameters.check(self)
        if self.skills < 2 and not self.continuous_skills:
            raise ValueError("skills must be at least 2, unless they are continuous.")

    def init(self, key: Key, spec: Spec) -> off_policy.State:
        """A new learner, and an empty buffer with room for each step's skill and log-probability."""
        return off_policy.init_keeping(
            self, key, spec, extras={"skill": jnp.zeros(self.skills), "log_prob": jnp.float32(0)}
        )

    def store(self, state: off_policy.State, rollout: Rollout) -> off_policy.State:
        """Take a rollout into the buffer and the running statistics, without learning from it."""
        _check_extras(rollout)
        seen = self._observed(state.learner.spec, rollout.obs, rollout.next_obs)
        stats = normalize.update(state.learner.dynamics_stats, seen, mask=rollout.valid)
        return off_policy.store(self, state.replace(learner=state.learner.replace(dynamics_stats=stats)), rollout)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """SAC's learner, the skill-dynamics model with its optimiser, and the normalisers."""
        support.check(self, spec)
        (sac_key, model_key), example = jax.random.split(key), spaces.zeros(spec.observation_space)
        return Learner(
            spec=spec,
            sac=self._sac().init_learner(sac_key, self._skills(spec).joined_spec()),
            dynamics=TrainState.init(self._model(spec).init_params(model_key), self.optimizer, self.learning_rate),
            dynamics_stats=normalize.init(self._observed(spec, example, example)),
            normalizers=Normalizers.init(self, spec),
        )

    def policy(self, learner: Learner, *, explore: bool) -> SkillPolicy:
        """It draws a skill for each episode. `with_skill(skill)` gives the policy of one."""
        skills, stats = self._skills(learner.spec), learner.normalizers.obs_stats
        if stats is not None:
            stats = stats.replace(mean=skills.joined(stats.mean, None), variance=skills.joined(stats.variance, None))
        return SkillPolicy(
            skills=skills, actor=self._sac().policy(learner.sac, explore=explore).replace(obs_stats=stats)
        )

    def planner(
        self,
        learner: Learner,
        *,
        goal: ArrayLike | None = None,
        reward: Callable[[Array], Array] | None = None,
        horizon: int = 4,
        hold: int = 1,
        samples: int = 64,
        iterations: int = 4,
        temperature: Scalar = 0.1,
    ) -> planning.Planner:
        """A policy for a new aim, with no more training: it tries plans of skills on the model.

        Args:
            goal: Features to get near to. Give this or `reward`.
            reward: From the features of one predicted step to one number.
            horizon: The skills in a plan.
            hold: The steps that each of them lasts.
            samples: The plans that are tried at once. The next plan is their mean, weighted by a softmax of return.
            iterations: How often that is done for each action.
            temperature: Of the softmax, in standard deviations of the returns.
        """
        if (goal is None) == (reward is None):
            raise TypeError("planner needs either goal or reward.")
        aim = Partial(planning.nearness, jnp.asarray(goal, jnp.float32)) if reward is None else Partial(reward)
        sizes = {"horizon": horizon, "hold": hold, "samples": samples, "iterations": iterations}
        policy, dynamics = self.policy(learner, explore=False), self._dynamics(learner)
        return planning.Planner(policy=policy, dynamics=dynamics, reward=aim, temperature=temperature, **sizes)

    def intrinsic_reward(self, key: Key, learner: Learner, *, obs: PyTree, next_obs: PyTree, skills: Array) -> Array:
        """`exploration.skill_reward` of [B, ...] steps under today's model. `skills` are [B, size] vectors."""
        seen, skills = self._observed(learner.spec, obs, next_obs), jnp.asarray(skills, jnp.float32)
        if skills.shape != (needed := (*seen["features"].shape[:-1], self.skills)):
            raise ValueError(f"skills has shape {skills.shape}, but should have {needed}; discrete ones are one-hot.")
        if self.continuous_skills:
            draw = self._skills(learner.spec).draw
            others = shards.drawn(lambda like: draw(key, (self.other_skills, *like.shape[1:-1])), skills[None], axis=1)
        else:
            others = jnp.stack([jnp.roll(skills, shift, axis=-1) for shift in range(1, self.skills)])
        log_probs = self._dynamics(learner).log_prob(**seen, skills=jnp.concatenate([skills[None], others]))
        return exploration.skill_reward(log_probs=log_probs[0], other_log_probs=log_probs[1:])

    def update(
        self, key: Key, learner: Learner, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step of the model; then one of SAC, on the rewards that the model now gives."""
        seen, (reward_key, sac_key) = batches.prepare(self, learner, batch), jax.random.split(key)
        _check_extras(batch)
        skills, joined = batch.extras["skill"], self._skills(learner.spec).joined
        learner, metrics = self._update_dynamics(learner, batch, seen, progress)

        rewards = self.intrinsic_reward(reward_key, learner, obs=batch.obs, next_obs=batch.next_obs, skills=skills)
        batch = batch.replace(obs=joined(seen.obs, skills), next_obs=joined(seen.next_obs, skills), rewards=rewards)
        inner, out = self._sac().update(sac_key, learner.sac, batch, progress=progress)
        metrics = with_extra_metrics(metrics | {"intrinsic_reward": rewards.mean()}, sac=out.metrics)
        return learner.replace(sac=inner), out.replace(metrics=metrics)

    def _update_dynamics(
        self, learner: Learner, batch: Transitions, seen: Batch, progress: Scalar
    ) -> tuple[Learner, Metrics]:
        skills, steps = batch.extras["skill"], self._observed(learner.spec, batch.obs, batch.next_obs)
        inputs = self._skills(learner.spec).joined(seen.obs, skills)
        today = self._sac().policy(learner.sac, explore=True).output(inputs).log_prob(seen.actions)

        def objective(params: PyTree) -> Array:
            each = losses.skill_dynamics(
                log_probs=self._dynamics(learner).replace(params=params).log_prob(**steps, skills=skills),
                policy_log_probs=today,
                behavior_log_probs=batch.extras["log_prob"],
                max_ratio=self.max_ratio,
            )
            return seen.weighted_mean(each)

        loss, grads = jax.value_and_grad(objective)(learner.dynamics.params)
        rate = value_at(self.learning_rate, progress)
        dynamics, _ = learner.dynamics.step(grads, self.optimizer, rate, self.max_grad_norm)
        return learner.replace(dynamics=dynamics), {"dynamics_loss": loss}

    def _observed(self, spec: Spec, obs: PyTree, next_obs: PyTree) -> dict[str, Array]:
        features, following = map(self._skills(spec).features, (obs, next_obs))
        return {"features": features, "changes": following - features}

    def _sac(self) -> SAC:
        """It gets observations that are normalised already."""
        shared = {field.name for field in dataclasses.fields(SAC)} & vars(self).keys() - {"normalize_observations"}
        return SAC(**{name: getattr(self, name) for name in shared})

    def _skills(self, spec: Spec) -> Skills:
        return Skills(spec=spec, size=self.skills, continuous=self.continuous_skills, chosen=self.skill_features)

    def _dynamics(self, learner: Learner) -> Dynamics:
        model, params = self._model(learner.spec), learner.dynamics.params
        return Dynamics(model=model, params=params, stats=learner.dynamics_stats, relative=self.relative_skills)

    def _model(self, spec: Spec) -> Model:
        size = len(jax.eval_shape(lambda: self._skills(spec).features(spaces.zeros(spec.observation_space))))
        inputs = Box(-np.inf, np.inf, (self.skills + size * (not self.relative_skills),))
        return Model(
            spec=Spec(observation_space=inputs, action_space=spec.action_space),
            head=heads.NormalMixture(size=size, components=self.components),
            mlp=MLP(hidden=self.hidden, activation=self.activation),
        )


def _check_extras(steps: Any) -> None:
    if not isinstance(steps.extras, dict) or not {"skill", "log_prob"} <= steps.extras.keys():
        raise ValueError("DADS learns only from its own exploring policy: extras must have each skill and log_prob.")

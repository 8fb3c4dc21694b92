"""The running statistics that a learner keeps of observations and rewards."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl import normalize
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.core import masks, spaces
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, PyTree


class Normalizers(Record):
    """Each part is `None` while its setting is off."""

    obs_stats: normalize.Stats | None
    return_stats: normalize.Stats | None
    running_returns: Array | None

    @classmethod
    def init(cls, agent: Settings, spec: Spec) -> Self:
        example = spaces.zeros(spec.observation_space)
        # Only floating-point leaves are standardised, and a mask must not be.
        example = masks.replaced(spec, example, example, lambda mask: jax.tree.map(lambda flags: flags != 0, mask))
        scales_rewards = getattr(agent, "normalize_rewards", False)
        return cls(
            obs_stats=normalize.init(example) if agent.normalize_observations else None,
            return_stats=normalize.init(0.0) if scales_rewards else None,
            running_returns=jnp.zeros(spec.num_envs, jnp.float32) if scales_rewards else None,
        )

    def obs(self, obs: PyTree) -> PyTree:
        return standardized(self.obs_stats, obs)

    def rewards(self, rewards: Array) -> Array:
        return rewards if self.return_stats is None else normalize.scale(self.return_stats, rewards)


def standardized(stats: normalize.Stats | None, obs: PyTree) -> PyTree:
    return obs if stats is None else normalize.standardize(stats, obs)


def update_normalizers(agent: Settings, learner: Any, rollout: Rollout) -> Any:
    """The learner with a rollout taken into its running statistics.

    `learn` does this itself. In a loop of your own round `update`, call it on fresh experience if
    `normalize_observations` or `normalize_rewards` is on.
    """
    state = learner.normalizers
    if state.obs_stats is not None:
        state = state.replace(obs_stats=normalize.update(state.obs_stats, rollout.obs, mask=rollout.valid))
    if state.return_stats is not None:

        def step(running: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, ended, valid = inputs
            total = agent.gamma * running + reward
            return jnp.where(valid, jnp.where(ended, 0.0, total), running), total

        valid = jnp.ones_like(rollout.ended) if rollout.valid is None else rollout.valid
        running, totals = jax.lax.scan(step, state.running_returns, (rollout.rewards, rollout.ended, valid))
        stats = normalize.update(state.return_stats, totals, mask=valid)
        state = state.replace(return_stats=stats, running_returns=running)
    return learner.replace(normalizers=state)


def without_running_returns(learner: Any) -> Any:
    zeros = jax.tree.map(jnp.zeros_like, learner.normalizers.running_returns)
    return learner.replace(normalizers=learner.normalizers.replace(running_returns=zeros))

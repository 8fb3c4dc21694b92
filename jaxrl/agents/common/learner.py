"""What every learner holds: its spaces, and the running statistics of observations and rewards."""

from typing import Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxrl import normalize
from jaxrl.core import freezing, masks, shards, spaces
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.sets import Set
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, PyTree, Scalar
from jaxrl.networks.encoders import holds_amounts


class Normalizers(Record):
    """Running statistics. Each part is `None` while its setting is off. `frozen` is as in `TrainState`.

    The rows of each of the `sets` have the same moments, which are those of the rows that exist.
    """

    obs_stats: normalize.Stats | None
    return_stats: normalize.Stats | None
    running_returns: Array | None
    frozen: tuple[int, ...] = static(default=())
    sets: tuple[Set, ...] = static(default=())

    @classmethod
    def init(
        cls, spec: Spec, *, observations: bool, rewards: bool, integers: bool = False, sets: tuple[Set, ...] = ()
    ) -> Self:
        """With `integers`, integer boxes other than bytes are standardised too."""
        space = spec.observation_space
        example = spaces.map_leaves(
            lambda part, x: x.astype(jnp.float32) if integers and holds_amounts(part) else x, space, spaces.zeros(space)
        )
        # Only floating-point leaves are standardised, and a mask must not be.
        example = masks.replaced(spec, example, example, lambda mask: jax.tree.map(lambda flags: flags != 0, mask))
        for key in (each.mask_key for each in sets if each.mask_key):
            example[key] = example[key].astype(bool)
        return cls(
            sets=sets,
            obs_stats=normalize.init(example) if observations else None,
            return_stats=normalize.init(0.0) if rewards else None,
            running_returns=jnp.zeros(spec.num_envs, jnp.float32) if rewards else None,
        )

    def obs(self, obs: PyTree) -> PyTree:
        """Observations as the networks see them."""
        return obs if self.obs_stats is None else normalize.standardize(self.obs_stats, obs)

    def rewards(self, rewards: Array) -> Array:
        """Rewards as the losses see them."""
        return rewards if self.return_stats is None else normalize.scale(self.return_stats, rewards)


class Learner(Record):
    """The base of a `BaseAgent`'s learner. Subclass it, and add the weights and whatever else `update` changes."""

    spec: Spec = static()
    normalizers: Normalizers


LearnerT = TypeVar("LearnerT", bound=Learner)


class AgentState(Record, Generic[LearnerT]):
    """What an agent carries from one iteration to the next. Subclass it to carry more."""

    learner: LearnerT


class _Discounts(Protocol):
    @property
    def gamma(self) -> Scalar: ...


def update_normalizers(agent: _Discounts, learner: LearnerT, rollout: Rollout) -> LearnerT:
    """The learner with a rollout taken into its running statistics.

    `learn` does this itself. In a loop of your own round `update`, call it on fresh experience if
    `normalize_observations` or `normalize_rewards` is on.
    """
    state = learner.normalizers
    if state.obs_stats is not None:
        stats = normalize.update(state.obs_stats, rollout.obs, mask=rollout.valid)
        for each in (each for each in state.sets if stats.mean[each.key] is not None):
            rows = _row_stats(state.obs_stats, each, rollout)
            mean, variance = (
                {each.key: jnp.broadcast_to(x, stats.mean[each.key].shape)} for x in (rows.mean, rows.variance)
            )
            stats = stats.replace(mean=stats.mean | mean, variance=stats.variance | variance)
        state = state.replace(obs_stats=stats)
    if state.return_stats is not None and state.running_returns is not None:

        def step(running: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, ended, valid = inputs
            total = agent.gamma * running + reward
            return jnp.where(valid, jnp.where(ended, 0.0, total), running), total

        valid = jnp.ones_like(rollout.ended) if rollout.valid is None else rollout.valid
        running, totals = jax.lax.scan(step, state.running_returns, (rollout.rewards, rollout.ended, valid))
        stats = normalize.update(state.return_stats, totals, mask=valid)
        state = state.replace(return_stats=stats, running_returns=running)
    return learner.replace(normalizers=freezing.restored(state, learner.normalizers, state.frozen))


def _row_stats(stats: normalize.Stats, each: Set, rollout: Rollout) -> normalize.Stats:
    """One row's moments, with a rollout's rows taken in. They weigh as much as its observations do."""
    valid = jnp.ones_like(rollout.ended) if rollout.valid is None else rollout.valid
    exists = each.exists(rollout.obs, valid.ndim) & valid[..., None]
    rows, observations = (shards.total(flags.sum(dtype=jnp.float32)) for flags in (exists, valid))
    count = stats.count * rows / jnp.maximum(observations, 1.0)
    before = normalize.Stats(count=count, mean=stats.mean[each.key][0], variance=stats.variance[each.key][0])
    return normalize.update(before, rollout.obs[each.key], mask=exists)

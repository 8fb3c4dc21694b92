"""Replayed experience as an off-policy agent's networks see it. Transitions and sequences both become a `Batch`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import returns
from jaxrl.agents.common import recurrent
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.core import actions, checks, modes
from jaxrl.core.arrays import counted, masked_mean
from jaxrl.core.types import Array, PyTree
from jaxrl.networks.recurrent import History
from jaxrl.replay import Sequences, Transitions

_SHARE_OF_LARGEST = 0.9  # In a sequence's priority, as in R2D2. The rest is the mean.


class Batch(Transitions):
    """Normalised transitions with actions in network units: [B, ...], or from sequences [T, B, ...].

    Attributes:
        inputs: What the networks take for `obs`: those, or with memory a `History`.
        next_inputs: The same for `next_obs`.
        mask: False on the padding of sequences, where the weights are 0; `None` for transitions.
    """

    inputs: PyTree
    next_inputs: PyTree
    mask: Array | None = None

    @modes.numpy_promotion()
    def weighted_mean(self, loss: Array) -> Array:
        """The mean of a loss for each example, or the sum of such means over a first axis of critics."""
        weights = jnp.asarray(self.weights)
        return (weights * loss).sum() / (weights.size if self.mask is None else counted(self.mask))

    def mean(self, values: Array) -> Array:
        """Over the real examples, of `[N, ...]` values or with no first axis."""
        return masked_mean(values, None if self.mask is None else jnp.broadcast_to(self.mask, values.shape))

    def priorities(self, td_error: Array) -> Array:
        """[B] from the errors of one critic, or of several on a first axis."""
        errors = jnp.abs(td_error).reshape(-1, *self.rewards.shape).mean(0)
        if self.mask is None:
            return errors
        errors = jnp.where(self.mask, errors, 0.0)
        mean = errors.sum(0) / jnp.maximum(self.mask.sum(0, errors.dtype), 1)
        return _SHARE_OF_LARGEST * errors.max(0) + (1 - _SHARE_OF_LARGEST) * mean


def prepare(agent: Settings, learner: Any, batch: Transitions | Sequences) -> Batch:
    kind = Transitions if getattr(agent, "memory", None) is None else Sequences
    if not isinstance(batch, kind):
        raise TypeError(f"batch must be a jaxrl.replay.{kind.__name__}, but is a {type(batch).__name__}.")
    if isinstance(batch, Transitions):
        return _as_seen(learner, batch)

    steps, successors = of_sequences(learner, batch, gamma=agent.gamma, n_step=agent.n_step)
    history = _history(agent, learner, batch)
    own = jax.tree.map(lambda x: x[:-1], (history.obs, history.previous, history.first))
    inputs = history.replace(obs=own[0], previous=own[1], first=own[2])
    return steps.replace(inputs=inputs, next_inputs=history.replace(at=successors))


def of_sequences(learner: Any, batch: Sequences, *, gamma: Any, n_step: int) -> tuple[Batch, Array]:
    """A transition from each step after the burn-in, cut short at the window's end; and the step that it leads to."""
    named = {name: getattr(batch, name) for name in ("rewards", "terminated", "truncated", "mask", "first")}
    rewards, terminated, truncated, mask, _ = (x[batch.burn_in :] for x in checks.same_shape(**named))
    if rewards.ndim != 2 or checks.leading_axes("obs", batch.obs)[0] != batch.burn_in + len(rewards) + 1:
        raise ValueError("a batch of sequences needs rewards [T, B], and one more step of obs: [T + 1, B, ...].")
    weights = jnp.ones(rewards.shape[1]) if batch.weights is None else batch.weights
    weights = checks.same_shape(weights=weights, **{"a step of rewards": rewards[0]})[0]

    is_last = truncated | ~jnp.roll(mask, -1, axis=0)
    summed = returns.n_step(rewards=rewards, terminated=terminated, truncated=is_last, gamma=gamma, n=n_step)
    successors = jnp.arange(len(rewards))[:, None] + summed.steps
    obs, taken, extras, info = jax.tree.map(
        lambda x: jnp.asarray(x)[batch.burn_in :], (batch.obs, batch.actions, batch.extras, batch.info)
    )
    steps = Transitions(
        obs=jax.tree.map(lambda x: x[:-1], obs),
        actions=taken,
        rewards=summed.rewards,
        discounts=summed.discounts,
        next_obs=jax.tree.map(lambda x: x[successors, jnp.arange(len(weights))], obs),
        weights=jnp.where(mask, weights, 0.0),
        extras=extras,
        info=info,
    )
    return _as_seen(learner, steps).replace(mask=mask), successors


def _as_seen(learner: Any, batch: Transitions) -> Batch:
    weights = jnp.ones(jnp.shape(batch.rewards)) if batch.weights is None else batch.weights
    rewards, discounts, weights = checks.same_shape(rewards=batch.rewards, discounts=batch.discounts, weights=weights)
    obs, next_obs = learner.normalizers.obs(batch.obs), learner.normalizers.obs(batch.next_obs)
    return Batch(
        obs=obs,
        actions=actions.from_env(learner.spec.action_space, batch.actions),
        rewards=learner.normalizers.rewards(rewards),
        discounts=discounts,
        next_obs=next_obs,
        weights=weights,
        memory=batch.memory,
        extras=batch.extras,
        info=batch.info,
        member_rewards=jax.tree.map(learner.normalizers.rewards, batch.member_rewards),
        inputs=obs,
        next_inputs=next_obs,
    )


def _history(agent: Settings, learner: Any, batch: Sequences) -> History:
    """Of all T + 1 observations. Sequences without a stored memory begin with a blank one."""
    mask, after = jnp.asarray(batch.mask, bool), recurrent.after_steps(agent, learner.spec, batch)
    start = recurrent.blank_start(agent, learner, mask.shape[1]) if batch.memory is None else batch.memory
    if not isinstance(start, dict) or start.keys() != {"states", "previous"}:
        raise TypeError("batch.memory must come from rollouts that have been through agent.for_replay.")
    follows = jnp.concatenate([jnp.zeros_like(mask[:1]), mask])
    first = jnp.concatenate([jnp.asarray(batch.first, bool), jnp.zeros_like(mask[:1])])
    return History(
        obs=learner.normalizers.obs(batch.obs),
        previous=jnp.where(follows[..., None], jnp.concatenate([after[:1], after]), start["previous"]),
        first=first,
        states=start["states"],
        skipped=~mask[: batch.burn_in],
        burn_in=batch.burn_in,
    )

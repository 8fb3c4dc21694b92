"""The base of agents that learn from each rollout once: its padding, its successors and its minibatches."""

import math

import jax
import jax.numpy as jnp

from jaxrl import parallel
from jaxrl.agents.common import recurrent
from jaxrl.agents.common.base import BaseAgent
from jaxrl.agents.common.learner import LearnerT
from jaxrl.agents.settings.hyperparameters import standard
from jaxrl.arrays import merge_axes, select
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, PyTree
from jaxrl.networks.model import Model
from jaxrl.networks.recurrent import History, RecurrentModel
from jaxrl.types import Cell

_LEAST_MINIBATCH, _MOST_MINIBATCHES = 128, 16  # Advantages that are standardised within fewer steps are mostly noise.


class OnPolicyAgent(BaseAgent[LearnerT]):
    """A `BaseAgent` with no replay. A subclass defines `init_learner`, `policy` and `learn`."""

    rollout_length: int = standard(128)
    minibatches: int | None = standard(1)
    memory: Cell | None = standard(None)
    memory_size: int = standard(64)
    feed_action: bool = standard(False)
    feed_reward: bool = standard(False)
    sequence_length: int = standard(16)

    def next_outputs(
        self, learner: LearnerT, model: Model, params: PyTree, rollout: Rollout, *, member: int = 0
    ) -> PyTree:
        """A model's outputs on `next_obs`, each with the hidden state that its step left, also at an episode's end."""
        inputs = learner.normalizers.obs(rollout.next_obs)
        if not isinstance(model, RecurrentModel):
            return model.run(params, inputs)
        _, states = model.unroll(params, self.model_inputs(learner, rollout)[1], member)
        previous = self._feed.after_steps(learner.spec, rollout)
        previous = recurrent.normalize_previous(previous, self._feed.return_stats(learner))
        steps = (inputs, previous, jnp.zeros(rollout.rewards.shape, bool))
        obs, previous, first = jax.tree.map(lambda x: x[None], merge_axes(steps, 2))
        history = History(obs=obs, previous=previous, first=first, states={model.part: (merge_axes(states, 2),)})
        return jax.tree.map(lambda x: x.reshape(*rollout.rewards.shape, *x.shape[2:]), model.run(params, history))

    def minibatch_size(self, shape: tuple[int, ...]) -> int:
        """The examples or sequences in each of the `minibatches` of a batch whose shape is [B] or [T, B]."""
        *time, count = shape
        if self.minibatches is None:
            most = min(math.prod(shape) * parallel.count() // _LEAST_MINIBATCH, _MOST_MINIBATCHES)
            return count // max(parts for parts in range(1, max(most, 1) + 1) if count % parts == 0)
        if count % self.minibatches:
            whole = "num_envs * rollout_length / sequence_length" if time else "num_envs * rollout_length"
            raise ValueError(f"minibatches ({self.minibatches}) must divide {whole} ({count}).")
        return count // self.minibatches

    def to_sequences(self, tree: PyTree, rollout: Rollout) -> tuple[PyTree, PyTree]:
        """A rollout's [T, B, ...] data as [sequence_length, N, ...], and the memory that `sequence_inputs` needs."""
        length = min(self.sequence_length, steps := len(rollout.rewards))
        if steps % length:
            raise ValueError(f"sequence_length ({length}) must divide rollout_length ({steps}).")

        def cut(x: Array) -> Array:
            pieces = x.reshape(steps // length, length, *x.shape[1:]).swapaxes(0, 1)
            return pieces.reshape(length, steps // length * x.shape[1], *x.shape[2:])

        tree, memory = jax.tree.map(cut, (tree, self._feed.starts_of(rollout) | {"first": rollout.first}))
        return tree, memory | {"states": jax.tree.map(lambda x: x[:1], memory["states"])}

    def sequence_inputs(self, learner: LearnerT, obs: PyTree, memory: PyTree) -> PyTree:
        """What models take for normalised observations, given `to_sequences`'s memory or `None`."""
        return self._feed.resumed(learner, obs, memory)


def mask_padding(rollout: Rollout) -> Rollout:
    """A rollout, checked, with a real step in place of each padding step, and returns cut before those."""
    rollout._check_shape()
    if rollout.valid is None:
        return rollout
    # Padding may hold anything, and a NaN would get past a mask in the gradient.
    valid = jnp.asarray(rollout.valid)
    real = jax.tree.map(lambda x: jnp.broadcast_to(merge_axes(x, 2)[valid.ravel().argmax()], x.shape), rollout)
    rollout = select(valid, rollout, real).replace(valid=valid)
    return rollout.replace(truncated=rollout.truncated | ~jnp.roll(valid, -1, axis=0))

"""The running episodes of a pool, as lists of arrays: checked observations, and their statistics. It needs no JAX."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from gymnasium import Space

from jaxrl.core.plain_types import PyTree
from jaxrl.envs.host.pool import FROM_ENVIRONMENT, Leaves, Outcome, Pool
from jaxrl.spaces import host_arrays, plain

Result = TypeVar("Result")
T = TypeVar("T")
_STATE = ("obs_leaves", "_so_far", "first", "finished", "is_live", "last_rewards", "lengths", "returns")


class Form(NamedTuple):
    """The name, the space and JAX's dtype of each innermost observation, and the innermost spaces of the actions."""

    observations: list[tuple[str, Space, np.dtype]]
    actions: list[Space]


class Running:
    """Arrays here are replaced and never changed, since JAX may still be reading them.

    Attributes:
        obs_leaves: What to act on.
        first: The next real step is its episode's first.
        is_live: False where that is a final one, because the next step only resets.
        last_rewards: Of the step before; 0 on a first step.
        returns: So far, as they are reported. With `lengths`, final where `finished`, until the next step.
    """

    def __init__(self, pool: Pool, form: Form, info_keys: tuple[str, ...]) -> None:
        axes = ((index, name, plain.stack_axis(space)) for index, (name, space, _) in enumerate(form.observations))
        self._stacks = [(index, name, axis) for index, name, axis in axes if axis is not None]
        self.pool, self.form, self.size, self.render = pool, form, pool.size, pool.render
        self.info_keys, self.set_attributes, self._all = info_keys, pool.set_attributes, np.ones(pool.size, bool)

    @property
    def state(self) -> PyTree:
        """All that a step changes, as [B, ...] arrays."""
        return [getattr(self, name) for name in _STATE]

    @state.setter
    def state(self, values: PyTree) -> None:
        vars(self).update(zip(_STATE, values, strict=True))

    def reset(self, seeds: list[int]) -> None:
        self.obs_leaves = self._check(_noted(self.pool.reset, seeds))
        self.is_live = self._all
        self.first, self.finished = np.ones(self.size, bool), np.zeros(self.size, bool)
        self.last_rewards = np.zeros(self.size, np.float32)
        self.returns, self.lengths = self._so_far = np.zeros(self.size), np.zeros(self.size, int)

    def step_leaves(self, actions: Leaves) -> Outcome:
        outcome = _noted(self.pool.step, [*map(host_arrays.action, self.form.actions, actions)])
        is_same, valid = outcome.next_obs is outcome.obs, outcome.valid
        outcome.obs = self._check(outcome.obs)
        outcome.next_obs = outcome.obs if is_same else self._check(outcome.next_obs)
        for index, name, axis in self._stacks:
            host_arrays.check_slides(name, axis, self.obs_leaves[index], outcome.next_obs[index], valid)

        # Each operation costs more than its arithmetic, so those that most steps do not need are skipped.
        ended = outcome.terminated | outcome.truncated
        scores = outcome.rewards if outcome.scores is None else outcome.scores
        outcome.rewards = outcome.rewards.astype(np.float32)
        self.first, self.finished = ended, ended if outcome.finished is None else outcome.finished
        if np.count_nonzero(valid) < self.size:
            self.first, self.finished, scores = ended | ~valid, self.finished & valid, np.where(valid, scores, 0.0)
        self.returns, self.lengths = self._so_far[0] + scores, self._so_far[1] + valid
        self.obs_leaves, self._so_far = outcome.obs, (self.returns, self.lengths)
        self.is_live, self.last_rewards = self._all, outcome.rewards
        if np.count_nonzero(self.first) or np.count_nonzero(self.finished):
            self._so_far = np.where(self.finished, 0.0, self.returns), self.lengths * ~self.finished
            self.is_live, self.last_rewards = ~(ended & is_same), np.where(self.first, np.float32(0), outcome.rewards)
        return outcome

    def _check(self, leaves: Leaves) -> Leaves:
        parts = zip(self.form.observations, leaves, strict=True)
        return [host_arrays.in_dtype(name, space, leaf, dtype) for (name, space, dtype), leaf in parts]


def _noted(method: Callable[[T], Result], argument: T) -> Result:
    """The note tells the command line that an error is not one of usage."""
    try:
        return method(argument)
    except Exception as error:
        if FROM_ENVIRONMENT not in getattr(error, "__notes__", ()):
            error.add_note(FROM_ENVIRONMENT)
        raise

"""Hindsight replay with the `compute_reward` and `compute_terminated` of a Python environment."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import numpy as np

from jaxrl.core.record import static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, ArrayLike, PyTree
from jaxrl.envs.host.episodes import FROM_ENVIRONMENT
from jaxrl.envs.info import SUCCESS
from jaxrl.loop import goal_checks
from jaxrl.loop.goal_checks import GoalSteps
from jaxrl.replay import Hindsight

_MOST_STEPS_WITHOUT_EFFECT = 200  # Of the goal on a reward that reads `info`.


class _WatchedInfo(dict[str, object]):
    """An `info` that tells when it is read."""

    def __init__(self, info: object, on_read: Callable[[], None]) -> None:
        super().__init__(info if isinstance(info, dict) else {})
        if SUCCESS in self.keys():  # It is about the real goal, so no other goal's reward may rest on it.
            self[SUCCESS] = False
        self._on_read = on_read

    def __getitem__(self, key: str) -> object:
        self._on_read()
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._on_read()
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:  # With this, copies too are made through `__getitem__`.
        self._on_read()
        return super().__iter__()

    def get(self, key: str, default: object = None) -> object:
        self._on_read()
        return super().get(key, default)

    def items(self) -> Any:
        self._on_read()
        return super().items()

    def values(self) -> Any:
        self._on_read()
        return super().values()


class _Method:
    """One of the two methods, on [N, ...] goals. It is called row by row, unless it takes only batches, as in SB3."""

    def __init__(self, name: str, function: Callable[..., ArrayLike], dtype: type[np.generic]) -> None:
        self._name, self._function, self._dtype = name, function, dtype
        self._call: Callable[[PyTree, PyTree, np.ndarray], np.ndarray] = self._first_call

    def __call__(self, achieved: PyTree, desired: PyTree, infos: np.ndarray) -> Array:
        try:
            achieved, desired = jax.tree.map(np.array, (achieved, desired))  # It may write to them.
            return cast(Array, self._call(achieved, desired, infos))
        except Exception as error:
            error.add_note(f"Hindsight replay called the environment's {self._name}.")
            error.add_note(FROM_ENVIRONMENT)
            raise

    def _first_call(self, achieved: PyTree, desired: PyTree, infos: np.ndarray) -> np.ndarray:
        try:
            values, self._call = self._on_rows(achieved, desired, infos), self._on_rows
        except Exception as error:
            try:
                values, self._call = self._on_batch(achieved, desired, infos), self._on_batch
            except Exception as other:
                error.add_note(f"With a batch of goals and of infos, it failed too: {other!r}")
                raise error from None
        return values

    def _on_rows(self, achieved: PyTree, desired: PyTree, infos: np.ndarray) -> np.ndarray:
        leaves, structure = jax.tree.flatten((achieved, desired))
        rows = zip(infos, *leaves, strict=True)
        values = [self._function(*jax.tree.unflatten(structure, goals), info) for info, *goals in rows]
        return self._one_each(values, len(infos))

    def _on_batch(self, achieved: PyTree, desired: PyTree, infos: np.ndarray) -> np.ndarray:
        return self._one_each(self._function(achieved, desired, infos), len(infos))

    def _one_each(self, values: object, count: int) -> np.ndarray:
        if (array := np.asarray(values)).size != count or array.dtype.kind not in "biuf":
            raise ValueError(f"{self._name} must give one number for each goal, but gave {values!r:.60} for {count}.")
        return array.astype(self._dtype).ravel()


class PythonGoals:
    """The two methods, with the checks that they must pass.

    Replay holds no `info`. Relabelling passes one real step's, and carries over what the step's own added to its
    reward, which `check` makes sure comes to the same.
    """

    def __init__(
        self, reward: Callable[..., ArrayLike], ending: Callable[..., ArrayLike] | None, *, has_curriculum: bool
    ) -> None:
        self._reward = _Method("compute_reward", reward, np.float32)
        self.ending = ending and _Method("compute_terminated", ending, np.bool_)
        self._has_curriculum, self._reads_info, self._has_ongoing_reference = has_curriculum, False, False
        self._reference = self._watched({})
        self._goal_has_effect, self._steps_checked = False, 0
        self._error: Exception | None = None

    def check(self, rollout: Rollout, infos: np.ndarray) -> None:
        """Raise `ValueError` unless the methods reproduce these steps, whose infos are [T, B] objects."""
        valid = np.asarray(rollout.valid)
        if not valid.any():
            return
        may_be_success = np.array([not isinstance(x, dict) or np.all(x.get(SUCCESS, True)) for x in infos[valid]])
        steps = GoalSteps.of(rollout, np.frompyfunc(self._watched, 1, 1)(infos), lambda leaf: leaf[valid])
        if not self._has_ongoing_reference:  # The info of a last step may end any episode.
            place = int(np.argmin(steps.terminated))
            self._reference, self._has_ongoing_reference = steps.info[place], not steps.terminated[place]
            self._drop_abstract_ending(steps)
        flags = goal_checks.mismatches(steps, self._reward, self.ending, may_be_success=cast(Array, may_be_success))
        if self._reads_info:
            reference = self._references(len(steps.rewards))
            flags[goal_checks.INFO] = goal_checks.info_mismatches(steps, self._reward, self.ending, reference)
        for problem in (name for name, flag in flags.items() if flag.any()):
            row = flags[problem].argmax()
            computed = self._reward(steps.achieved, steps.desired, steps.info)[row]
            raise ValueError(
                f"hindsight cannot relabel this task: {goal_checks.PROBLEMS[problem]} The step paid "
                f"{steps.rewards[row]:g}, and compute_reward gives {computed:g}."
            )
        if self._reads_info:
            self._check_use_of_info(steps)

    def rewards(self, achieved: PyTree, desired: PyTree, original: PyTree, paid: np.ndarray) -> Array:
        infos = self._references(len(paid))
        rewards = self._reward(achieved, desired, infos)
        if self._reads_info and not self._has_curriculum:
            return rewards + (paid - self._reward(achieved, original, infos))
        return rewards

    def endings(self, achieved: PyTree, desired: PyTree) -> Array:
        assert self.ending is not None
        return self.ending(achieved, desired, self._references(len(jax.tree.leaves(achieved)[0])))

    def on_host(self, function: Callable[..., Array], dtype: type[np.generic], *arguments: PyTree) -> Array:
        """Call it from inside `jit`. An error waits for `raise_if_failed`, since XLA would turn it into text."""
        shape = jax.tree.leaves(arguments)[0].shape[:1]

        def guarded(*arguments: PyTree) -> np.ndarray:
            if self._error is None:
                try:
                    return np.asarray(function(*jax.tree.map(np.asarray, arguments)), dtype)
                except Exception as error:
                    self._error = error
            return np.zeros(shape, dtype)

        return jax.pure_callback(guarded, jax.ShapeDtypeStruct(shape, dtype), *arguments)

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def _watched(self, info: object) -> _WatchedInfo:
        return _WatchedInfo(info, functools.partial(setattr, self, "_reads_info", True))

    def _references(self, count: int) -> np.ndarray:
        return np.array([self._reference] * count, object)

    def _drop_abstract_ending(self, steps: GoalSteps) -> None:
        """Gymnasium-Robotics' `GoalEnv` has a `compute_terminated` that only raises."""
        try:
            if self.ending is not None:
                self.ending(steps.achieved, steps.desired, steps.info)
        except NotImplementedError:
            self.ending = None

    def _check_use_of_info(self, steps: GoalSteps) -> None:
        own = self._reward(steps.achieved, steps.desired, steps.info)
        if self._has_curriculum:
            other = self._reward(steps.achieved, steps.desired, self._references(len(own)))
            if goal_checks.differ(other, own).any():
                raise ValueError(goal_checks.INFO_AND_CURRICULUM)
        if not self._goal_has_effect:
            at_goal = self._reward(steps.achieved, steps.achieved, steps.info)
            self._goal_has_effect = bool(goal_checks.differ(at_goal, own).any())
            self._steps_checked += len(own)
            if not self._goal_has_effect and self._steps_checked >= _MOST_STEPS_WITHOUT_EFFECT:
                raise ValueError(goal_checks.IGNORES_GOAL)


class PythonHindsight(Hindsight):
    goals: PythonGoals = static()

    def _relabel_rewards(self, achieved: PyTree, desired: PyTree, original: PyTree, paid: Array) -> ArrayLike:
        return self.goals.on_host(self.goals.rewards, np.float32, achieved, desired, original, paid)

    def _endings(self, achieved: PyTree, desired: PyTree) -> ArrayLike:
        if self.goals.ending is None:
            return super()._endings(achieved, desired)
        return self.goals.on_host(self.goals.endings, np.bool_, achieved, desired)

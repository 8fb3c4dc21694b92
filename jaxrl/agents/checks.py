"""Checks for `agents.setting`. Each takes a name and a value, and returns the value in canonical form or raises."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from jaxrl import schedules
from jaxrl.core import validate
from jaxrl.core.types import PyTree
from jaxrl.messages import names

__all__ = [
    "flag",
    "learning_rate",
    "non_negative",
    "number",
    "one_of",
    "optional",
    "period",
    "positive",
    "scheduled",
    "size",
    "sizes",
    "such_that",
]

Check: TypeAlias = Callable[[str, PyTree], PyTree]


def _single(name: str, value: object) -> object:
    """Refuse a number, or a schedule's, that is several: it would broadcast against the environments or the batch."""
    for path, leaf in jax.tree.leaves_with_path(value):
        is_own_table = path and type(value).__module__ != schedules.__name__  # A user's schedule may hold arrays.
        if np.ndim(leaf) and not is_own_table:
            raise ValueError(
                f"{validate.leaf_name(name, path)} must be a single number, but has shape {np.shape(leaf)}. "
                "To train with several values, use jaxrl.sweep, or make the agent under jax.vmap."
            )
    return value


def such_that(test: Callable[[PyTree], bool], expected: str) -> Check:
    """Passes what `test` does. The error says that the value must be `expected`."""

    def check(name: str, value: object) -> object:
        if not test(value):
            raise TypeError(f"{name} must be {expected}, but is {value!r}.")
        return value

    return check


def flag() -> Check:
    """True or False."""
    return such_that(lambda value: isinstance(value, bool), "True or False")


def number(*, low: float = -np.inf, high: float = np.inf, above: bool = False) -> Check:
    """A finite number in [low, high], or in (low, high] with `above`. It may be a 0-d array, or traced."""
    return lambda name, value: _single(name, validate.number(name, value, low=low, high=high, above=above))


def positive() -> Check:
    """A finite number above 0."""
    return number(low=0.0, above=True)


def non_negative() -> Check:
    """A finite number from 0."""
    return number(low=0.0)


def scheduled(*, low: float = 0.0, high: float = np.inf) -> Check:
    """A number in [low, high], or a schedule within that."""
    return lambda name, value: _single(name, schedules.check(name, value, low=low, high=high))


def learning_rate() -> Check:
    """A number from 0, a schedule of progress, or an optax schedule of the optimiser's step count."""

    def check(name: str, value: object) -> object:
        if not callable(value) or isinstance(value, schedules.Schedule):
            return value if isinstance(value, schedules.ByStep) else scheduled()(name, value)
        # Any other function could as well mean the progress, or as in Stable-Baselines3 the progress that remains.
        if str(value.__module__).partition(".")[0] != "optax":
            raise TypeError(
                f"{name} must be a number, a jaxrl.schedules.Schedule or an optax schedule, but is the function "
                f"{value!r}. If it takes the optimiser's step count, pass schedules.ByStep(schedule=...)."
            )
        return schedules.ByStep(schedule=value)

    return check


def size(*, minimum: int = 1) -> Check:
    """A whole number, for a static setting."""
    return lambda name, value: validate.size(name, value, minimum=minimum)


def sizes(*, minimum: int = 1) -> Check:
    """A sequence of whole numbers, as a tuple."""
    is_list = such_that(lambda x: isinstance(x, Sequence) and not isinstance(x, str), "whole numbers such as (64, 64)")
    return lambda name, value: tuple(size(minimum=minimum)(f"each size in {name}", x) for x in is_list(name, value))


def period() -> Check:
    """A whole number from 1, for a setting that is a leaf and so may be a 0-d array, or traced."""

    def check(name: str, value: object) -> object:
        if isinstance(value, jax.Array | np.ndarray):
            validate.number(name, validate.integers(name, value), low=1)
            return _single(name, value)
        return validate.size(name, value)

    return check


def one_of(*choices: str) -> Check:
    """One of these words."""
    return lambda name, value: names.look_up(name, value, {choice: choice for choice in choices})


def optional(check: Check) -> Check:
    """`None`, or what `check` passes."""
    return lambda name, value: None if value is None else check(name, value)

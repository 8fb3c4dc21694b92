"""Rewards as functions: calling them, passing them into `jit`, and shaping them."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.record import Record, static
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, ArrayLike, PyTree, Scalar

Reward: TypeAlias = Callable[[Steps], Array]


class Function(Record):
    """A plain function as a pytree with no leaves. Only those with the same `version` share a compilation."""

    function: Callable[..., Any] = static()
    version: Hashable = static(default=None)

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.function(*arguments)


def as_pytree(name: str, function: Any, *, is_watched: bool = False) -> Any:
    """What can be an argument of `jit`. A record is one already, so new weights compile nothing.

    A function may read a global or an attribute that has changed since it was compiled. So it compiles again, unless
    it `is_watched` for such changes.
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"{name} must be a function, but is {function!r:.60}.")
    if isinstance(function, Record):
        return function
    if inspect.isroutine(function):
        is_fixed = is_watched or isinstance(getattr(function, "__self__", None), Record)
        return Function(function=function, version=None if is_fixed else object())
    # Other objects, such as a bound linen module, may refuse to be hashed.
    return Function(function=lambda *arguments: function(*arguments))


def rewards_of(reward: Reward, steps: Steps) -> Array:
    """[B] float32, provided that the function gives one number for each step."""
    return _one_each("a reward", reward(jax.tree.map(jnp.asarray, bare(steps))), len(steps))


def bare(steps: Steps) -> Steps:
    """What a reward may depend on: the observation, the action, the successor and `terminated`."""
    if not isinstance(steps, Steps):
        raise TypeError(f"expected jaxrl.data.Steps, such as dataset.flatten(), but got a {type(steps).__name__}.")
    if not len(steps):
        raise ValueError("there are no steps.")
    return Steps(obs=steps.obs, actions=steps.actions, next_obs=steps.next_obs, terminated=steps.terminated)


def shaping(now: Array, after: Array, terminated: Array, gamma: Scalar) -> Array:
    """From the potentials at both ends of each step."""
    return gamma * jnp.where(terminated, 0.0, after) - now


def shaped(reward: Reward, potential: Callable[[PyTree], Array], *, gamma: Scalar) -> Reward:
    """R + gamma potential(s') - potential(s), with the potential 0 after termination (Ng et al., 1999).

    Args:
        potential: From a batch of observations to [B] numbers.

    Example:
        >>> steps = Steps(obs=[1.0, 1.0], actions=[0, 0], next_obs=[4.0, 4.0], terminated=[False, True])
        >>> shaped(lambda steps: 0 * steps.obs, lambda obs: obs, gamma=0.5)(steps).tolist()
        [1.0, -1.0]
    """
    gamma = check_gamma(gamma)
    return Shaped(reward=as_pytree("reward", reward), potential=as_pytree("potential", potential), gamma=gamma)


class Shaped(Record):
    reward: Reward
    potential: Callable[[PyTree], ArrayLike]
    gamma: Scalar

    def __call__(self, steps: Steps) -> Array:
        now, after = (_one_each("a potential", self.potential(obs), len(steps)) for obs in (steps.obs, steps.next_obs))
        return rewards_of(self.reward, steps) + shaping(now, after, steps.terminated, self.gamma)


def check_gamma(gamma: Scalar) -> Scalar:
    validate.scalars(gamma=gamma)
    return validate.number("gamma", gamma, low=0.0, high=1.0)


def _one_each(name: str, values: ArrayLike, size: int) -> Array:
    if jnp.shape(values) != (size,):
        raise ValueError(f"{name} must map a batch of {size} to the shape ({size},), but gave {jnp.shape(values)}.")
    return jnp.asarray(values, jnp.float32)

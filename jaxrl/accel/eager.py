"""Keeping a policy's `act` fast in a Python loop."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Owner = TypeVar("Owner")
Result = TypeVar("Result")


def jitted_outside_jit(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """A record's method, compiled if it is called on concrete arrays. A program that is being traced gets it inline."""
    jitted = jax.jit(method)

    @functools.wraps(method)
    def call(self: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, keywords)))
        return (method if is_traced else jitted)(self, *arguments, **keywords)

    return call

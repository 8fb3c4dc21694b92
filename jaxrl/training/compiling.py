"""Compiling the programs that `train` repeats."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# LLVM keeps to 256-bit vectors unless it is asked. CPUs without wider ones ignore this.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@functools.cache
def donating(function: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """The jitted function, taking over the memory of its `state` so that the buffer is never held twice."""
    options = _supported(_CPU_OPTIONS) if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnames=static, donate_argnames="state", compiler_options=options)


def _supported(options: dict[str, Any]) -> dict[str, Any] | None:
    """The options, if this version of XLA knows them: they are not a stable interface."""
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return None
    return options

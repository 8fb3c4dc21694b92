"""Compiling the programs that `train` repeats."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core import spaces

# LLVM keeps to 256-bit vectors unless it is asked. CPUs without wider ones ignore this.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@functools.cache
def donating(function: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """The jitted function, taking over the memory of its `state` so that the buffer is never held twice."""
    options = _supported(_CPU_OPTIONS) if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnames=static, donate_argnames="state", compiler_options=options)


def calls_lapack(env: Any) -> bool:
    """On a CPU, batched LAPACK calls wait for a free thread, and there is none if each device has taken one."""
    if jax.default_backend() != "cpu":
        return False
    key, actions = jax.random.key(0), spaces.zeros(env.action_space, (env.num_envs,))
    return "lapack_" in jax.jit(lambda env: env.step(key, env.reset(key), actions)).lower(env).as_text()


def _supported(options: dict[str, Any]) -> dict[str, Any] | None:
    """The options, if this version of XLA knows them: they are not a stable interface."""
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return None
    return options

"""Compiling the programs that `train` runs."""

import functools
from collections.abc import Callable

import jax

from jaxrl import spaces
from jaxrl.accel.compiler_options import FOR_FAST_COMPILE, FOR_SPEED, supported
from jaxrl.envs.vector import EpisodeState, JaxEnv
from jaxrl.interfaces.protocols import Step
from jaxrl.kernels.threefry import with_native_draws


@functools.cache
def jit_donated(function: Callable[..., object], *static: str) -> jax.stages.Wrapped:
    """The jitted function, taking over the memory of its `state` so that the buffer is never held twice."""
    return jax.jit(
        with_native_draws(function),
        static_argnames=static,
        donate_argnames="state",
        compiler_options=supported(FOR_SPEED),
    )


@functools.cache
def jit_fast_compile(function: Callable[..., object], *static: str) -> jax.stages.Wrapped:
    """The jitted function, for one that runs once, so that compiling it takes longer than running it."""
    return jax.jit(with_native_draws(function), static_argnames=static, compiler_options=supported(FOR_FAST_COMPILE))


def calls_lapack(env: JaxEnv) -> bool:
    """On a CPU, batched LAPACK calls wait for a free thread, and there is none if each device has taken one."""
    if jax.default_backend() != "cpu":
        return False
    return "lapack_" in _first_step.lower(env).as_text()


@jax.jit
def _first_step(env: JaxEnv) -> tuple[EpisodeState, Step]:
    key = jax.random.key(0)
    return env.step(key, env.reset(jax.random.key(1)), spaces.zeros(env.action_space, (env.num_envs,)))

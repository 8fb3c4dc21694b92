"""Compiling the programs that `train` runs."""

import functools
from collections.abc import Callable, Mapping

import jax

from jaxrl import spaces
from jaxrl.envs.vector import EpisodeState, JaxEnv
from jaxrl.interfaces.protocols import Step
from jaxrl.kernels.threefry import with_native_draws

_FOR_SPEED = {
    "xla_cpu_prefer_vector_width": 512,  # LLVM keeps to 256 bits unless it is asked. Other CPUs ignore this.
    # Sums stay XLA's own, which fuse with their neighbours and are not handed to other threads.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# These halve the time to compile, and the speed. Level 0 would be quicker still, but it gave a wrong gradient.
_FOR_FAST_COMPILE = {"xla_backend_optimization_level": 1, "xla_cpu_use_fusion_emitters": False}


@functools.cache
def jit_donated(function: Callable[..., object], *static: str) -> jax.stages.Wrapped:
    """The jitted function, taking over the memory of its `state` so that the buffer is never held twice."""
    return jax.jit(
        with_native_draws(function),
        static_argnames=static,
        donate_argnames="state",
        compiler_options=_supported(_FOR_SPEED),
    )


@functools.cache
def jit_fast_compile(function: Callable[..., object], *static: str) -> jax.stages.Wrapped:
    """The jitted function, for one that runs once, so that compiling it takes longer than running it."""
    return jax.jit(with_native_draws(function), static_argnames=static, compiler_options=_supported(_FOR_FAST_COMPILE))


def calls_lapack(env: JaxEnv) -> bool:
    """On a CPU, batched LAPACK calls wait for a free thread, and there is none if each device has taken one."""
    if jax.default_backend() != "cpu":
        return False
    return "lapack_" in _first_step.lower(env).as_text()


@jax.jit
def _first_step(env: JaxEnv) -> tuple[EpisodeState, Step]:
    key = jax.random.key(0)
    return env.step(key, env.reset(jax.random.key(1)), spaces.zeros(env.action_space, (env.num_envs,)))


def _supported(options: Mapping[str, object]) -> dict[str, object] | None:
    """On a CPU, those of the options that this version of XLA knows: they are not a stable interface."""
    if jax.default_backend() != "cpu":
        return None
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: object) -> bool:
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True

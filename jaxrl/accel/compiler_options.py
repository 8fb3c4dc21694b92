"""XLA's options for a CPU."""

import functools
from typing import TypeAlias

import jax

Options: TypeAlias = tuple[tuple[str, object], ...]

FOR_SPEED: Options = (
    ("xla_cpu_prefer_vector_width", 512),  # LLVM keeps to 256 bits unless it is asked. Other CPUs ignore this.
    # Sums stay XLA's own, which fuse with their neighbours and are not handed to other threads.
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
)
# These halve the time to compile, and slow long loops. Level 0 would be quicker still, but it gave a wrong gradient.
FOR_FAST_COMPILE: Options = (("xla_backend_optimization_level", 1), ("xla_cpu_use_fusion_emitters", False))


def supported(options: Options) -> dict[str, object] | None:
    """On a CPU, those of the options that this version of XLA knows: they are not a stable interface."""
    if jax.default_backend() != "cpu":
        return None
    if _are_known(FOR_SPEED + FOR_FAST_COMPILE):
        return dict(options)
    return dict(option for option in options if _are_known((option,)))


@functools.cache
def _are_known(options: Options) -> bool:
    try:
        jax.jit(lambda: None, compiler_options=dict(options)).lower().compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True

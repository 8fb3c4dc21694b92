"""The process's use of its CPU cores."""

import math
import os
import warnings

from jaxrl.system import cgroups

XLA_THREADS = "PJRT_NPROC"


def cores() -> int:
    """How many cores this process may run on, or its container's CPU quota, rounded up, if that is less."""
    allowed = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    return math.ceil(min([allowed, *cgroups.cpu_quotas()]))


def configure_cpu() -> None:
    """Set the process up for small networks on a CPU. Call it before anything makes a JAX array or environment.

    XLA hands operations between its threads, which costs more than a small operation does. After this call it has one
    thread for each device, and jaxrl's native kernels use the other cores. Do not call it for convolutions, wide
    layers or heavy physics, which would then run on one core.

    It sets the environment variable `PJRT_NPROC` to 1, unless that is set already. Child processes inherit it.
    """
    if XLA_THREADS in os.environ:
        return
    if has_started():
        warnings.warn(
            "JAX has started, so configure_cpu() has no effect; call it right after the imports.", stacklevel=2
        )
    else:
        os.environ[XLA_THREADS] = "1"


def has_started() -> bool:
    """Whether JAX has made its backends, and with them its threads."""
    from jax._src import xla_bridge  # No public function tells this without starting them.

    return xla_bridge.backends_are_initialized()


def keep_freed_memory() -> None:
    """Have glibc reuse the scratch memory of one compiled call for the next, up to 31 MB.

    By default it gives such blocks back, and each call then faults their pages in again. It stops that for all sizes
    up to the largest block that it has seen freed (mallopt(3), on the dynamic threshold). This one is never touched.
    """
    bytes(31 * 2**20)

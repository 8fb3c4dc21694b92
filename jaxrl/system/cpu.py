"""The process's use of its CPU cores."""

import math
import os

from jaxrl.system import cgroups


def cores() -> int:
    """How many cores this process may run on, or its container's CPU quota, rounded up, if that is less."""
    allowed = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    return math.ceil(min([allowed, *cgroups.cpu_quotas()]))


def keep_freed_memory() -> None:
    """Have glibc reuse the scratch memory of one compiled call for the next, up to 31 MB.

    By default it gives such blocks back, and each call then faults their pages in again. It stops that for all sizes
    up to the largest block that it has seen freed (mallopt(3), on the dynamic threshold). This one is never touched.
    """
    bytes(31 * 2**20)

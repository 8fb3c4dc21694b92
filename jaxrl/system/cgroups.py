"""The limits of this process's control group and those above it, as Docker, Kubernetes, SLURM and systemd set them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[int]:
    """In bytes."""
    return (size for (size,) in _read("memory", v1=["memory.limit_in_bytes"], v2=["memory.max"]))


def cpu_quotas() -> Iterator[float]:
    """In cores."""
    pairs = _read("cpu", v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], v2=["cpu.max"])
    return (quota / period for quota, period in pairs if quota > 0)


def _read(controller: str, *, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """For each group, the numbers in the files that its version of cgroups has."""
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (_GROUPS / controller, v1) if controllers else (_GROUPS, v2)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # It is not mounted, or says "max".
                yield [int(word) for file in files for word in (root / folder / file).read_text().split()]

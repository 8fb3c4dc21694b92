"""The limits on memory and cores that are known before anything is allocated."""

import os

import jax
import jax.numpy as jnp
import pytest

from jaxrl.accel import memory_limits
from jaxrl.system import cgroups, cpu


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the files that Linux shows of this process and its control groups."""
    monkeypatch.setattr(memory_limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/", "memory.max": 10**9},
        {"cgroup": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": 10**9, "other/memory.max": 1},
        {"cgroup": "5:cpu:/other\n4:memory:/job", "memory/job/memory.limit_in_bytes": 10**9},
        {"cgroup": "4:memory:/docker/unmounted", "memory/memory.limit_in_bytes": 10**9},
    ],
)
def test_the_tightest_control_group_above_the_process_counts(container, files):
    container(files)
    memory_limits.check_fits("this", 10**9)
    with pytest.raises(ValueError, match=r"this takes 1\.5 GB, but the container has 1\.0 GB"):
        memory_limits.check_fits("this", 15 * 10**8)


def test_a_program_is_refused_if_its_scratch_memory_is_not_free(container):
    container({"cgroup": "0::/", "memory.max": 10**9})
    median = jax.jit(lambda size, scale: jnp.sort(jnp.arange(size) * scale)[size // 2], static_argnums=0)
    assert memory_limits.guarded(median)(5, 2.0) == 4
    with pytest.raises(ValueError, match=r"GB more, but the container has only 1\.0 of 1\.0 GB left"):
        memory_limits.guarded(median)(3 * 10**8, 2.0)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cgroup": "0::/", "cpu.max": "200000 100000"}, 2),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 8),
        ({"cgroup": "0::/", "cpu.max": "6400000 100000"}, 8),
        ({"cgroup": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"cgroup": "0::/job/step", "job/step/cpu.max": "400000 100000", "job/cpu.max": "125000 50000"}, 3),
        ({"cgroup": "3:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cgroup": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"cgroup": "3:cpuset:/", "cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({}, 8),
    ],
)
def test_a_cpu_quota_limits_the_cores(container, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    container(files)
    assert cpu.cores() == cores

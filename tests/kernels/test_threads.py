import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.kernels import build


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.usefixtures("native")
def test_workers_share_tasks_sleep_when_idle_and_survive_a_fork(tmp_path):
    sources = Path(__file__).with_name("threads_check.cc"), build.SOURCES / "threads.cc"
    flags = ["-std=c++17", "-pthread", "-Wall", "-Wextra", "-Werror", "-I", build.SOURCES]
    subprocess.run([*build.compiler(), *flags, *sources, "-o", tmp_path / "check"], check=True)
    done = subprocess.run([tmp_path / "check"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")

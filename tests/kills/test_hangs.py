"""Real processes whose environment hangs, or whose memory runs out."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

HANGING = """
import ctypes, itertools, sys, time
import jaxrl
from tests.contract import Recorder
from tests.host.python_envs import Counter

def deadlock():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

HOW = {
    "briefly": lambda: time.sleep(1),
    "in Python": lambda: time.sleep(600),
    "in native code": deadlock,
    "with the GIL": lambda: any(itertools.repeat(False)),
}

def at_step(env, result):
    if env.steps == 20:
        print("hanging", flush=True)
        HOW[sys.argv[1]]()

env = jaxrl.envs.from_gymnasium(lambda: Counter(at_step), processes=int(sys.argv[2]))
jaxrl.train(Recorder(), env, steps=10**9, out=sys.argv[3])
"""


@contextlib.contextmanager
def hanging(how, processes, folder):
    """The script once it hangs. Afterwards, none of the processes that it started may be left."""
    command = [sys.executable, "-c", HANGING, how, str(processes), str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        started = []
        try:
            assert script.stdout.readline() == b"hanging\n"
            started = psutil.Process(script.pid).children(recursive=True)
            yield script
            assert psutil.wait_procs(started, timeout=20)[1] == []
        finally:
            for process in (script, *started):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize(("how", "processes"), [("in Python", 0), ("in native code", 0), ("with the GIL", 1)])
def test_a_second_sigterm_ends_a_run_whose_environment_hangs(tmp_path, how, processes):
    with hanging(how, processes, tmp_path) as script:
        script.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            script.wait(1)
        script.terminate()
        assert script.wait(20) in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_a_sigterm_that_comes_twice_at_once_still_saves(tmp_path):
    with hanging("briefly", 0, tmp_path) as script:
        script.terminate()
        time.sleep(0.02)
        script.terminate()
        assert script.wait(60) == -signal.SIGTERM
    assert any((tmp_path / "checkpoints").iterdir())


def test_a_hanging_worker_does_not_outlive_a_killed_parent(tmp_path):
    with hanging("with the GIL", 1, tmp_path) as script:
        script.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--buffer-size 2e8", "a buffer_size of 200,000,000 takes"),
        ("--batch-size 2e7", "GB more"),
        ("--batch-size 2e7 --backend gymnasium", "GB more"),
    ],
)
def test_a_run_that_exceeds_the_limit_of_its_process_is_refused(flags, message):
    program = "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))\n"
    program += "from jaxrl.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, *f"train dqn CartPole-v1 --steps 2000 {flags}".split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
    assert "the process (ulimit -d) has" in done.stderr

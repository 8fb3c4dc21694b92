"""One run over two real processes."""

import os
import signal
import socket
import subprocess
import sys

import pytest

import jaxrl
from tests.helpers import assert_identical
from tests.kills.test_kills import finish, newest, wait_until

pytestmark = [pytest.mark.usefixtures("loopback_only"), pytest.mark.xdist_group("hosts")]


@pytest.fixture
def launch(tmp_path):
    started = []
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def start(*lines):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            address = f"127.0.0.1:{spare.getsockname()[1]}"
        for index, line in enumerate(lines):
            where = ["--distributed", f"{address},{len(lines)},{index}"] * (len(lines) > 1)
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | cache}
            started.append(subprocess.Popen([sys.executable, "-m", "jaxrl", *line.split(), *where], **options))
        return started[-len(lines) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_ppo_learns_on_two_processes_of_which_one_writes_and_its_policy_loads_on_one_device(launch, tmp_path):
    leader, follower = launch(*(f"train ppo CartPole-v1 --out {tmp_path / name}" for name in ("run", "unused")))
    assert "PPO on CartPole-v1" in finish(leader)[0]
    assert "PPO" not in finish(follower)[0]
    assert not (tmp_path / "unused").exists()
    assert float(finish(*launch(f"eval {tmp_path / 'run'}"))[0].split()[2]) > 475


def test_a_signal_to_either_process_saves_and_the_resumed_run_is_that_of_two_local_devices(launch, tmp_path):
    line = (
        "train dqn CartPole-v1 --num-envs 4 --steps 3200 --hidden 8 --batch-size 8 --warmup-steps 100 --buffer-size 500"
    )
    line += " --sampler prioritized --normalize-rewards --log-every 400 --eval-episodes 2"
    split = f"{line} --checkpoint-every 400 --out {tmp_path / 'split'}"
    leader, follower = launch(split, split)
    wait_until(lambda: newest(tmp_path / "split"), leader)
    follower.terminate()
    for process in (leader, follower):
        finish(process, -signal.SIGTERM)
    assert jaxrl.load(tmp_path / "split").steps < 3200

    for process in launch(split, f"{split} --seed 1"):
        assert "need the same agent, environment, seed" in finish(process, 2)[1]
    leader, follower = launch(f"{split} --gamma 0.5", f"{split} --gamma 0.5")
    assert "gamma is 0.99 there" in finish(leader, 2)[1]
    assert "another process of this run has failed" in finish(follower, 1)[1]

    for process in launch(split, split):
        finish(process)
    finish(*launch(f"{line} --devices 2 --out {tmp_path / 'local'}"))
    assert_identical(
        *((run.state, run.history) for run in (jaxrl.load(tmp_path / name) for name in ("split", "local")))
    )

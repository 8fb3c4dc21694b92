"""Real processes, stopped in real ways, and resumed by others."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.system import cpu
from tests.agents.abilities import ONLINE
from tests.helpers import assert_identical

COMMON = "--steps 6000 --num-envs 2 --hidden 8 --normalize-observations"
COMMON += " --log-every 70 --eval-every 1000 --eval-episodes 2"
REPLAY = {"warmup_steps": 100, "buffer_size": 500, "batch_size": 8, "sampler": "prioritized", "n_step": 2}
ON_POLICY = {"rollout_length": 8}
FURTHER_FLAGS = {
    "ppo": "--minibatches 2 --epochs 2",
    "appo": "--epochs 2",
    "td3": "--parameter-noise 0.1",
    "ddpg": "--noise ornstein_uhlenbeck",
    "memoryddpg": "--sequence-length 4 --memory-size 2",
    "maddpg": "--task-settings members=2",
    "maml": "--tasks 1 --rollout-length 4 --inner-learning-rate 0.1",
}


def flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return " ".join([f"--{name}", *map(str, value if isinstance(value, tuple) else [value])])


def arguments(name, entry):
    settings = entry.settings_from((REPLAY if entry.has_replay else ON_POLICY) | {"normalize_rewards": True})
    return " ".join([entry.task, *map(flag, settings, settings.values()), FURTHER_FLAGS.get(name, "")])


TASKS = {name: arguments(name, entry) for name, entry in ONLINE.items() if entry.kills}
# Each of these is killed. What a signal does is the same for all, so one with replay and one without get those too.
SIGNALS = ((signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130))


@pytest.fixture
def launch(tmp_path):
    """Starts the command. Whatever is still running at the end of the test is killed."""
    started = []
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def start(line, before=""):
        program = "import resource, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        program += f"{before}\nfrom jaxrl.cli import main; sys.exit(main())"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | cache}
        started.append(subprocess.Popen([sys.executable, "-c", program, *line.split()], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, err
    return out, err


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def newest(folder):
    return max((int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def is_saving(folder, after):
    return newest(folder) > after and any(int(p.stem) > newest(folder) for p in folder.glob("checkpoints/*.unfinished"))


@pytest.mark.parametrize("algorithm", TASKS)
def test_a_run_survives_kill_9_sigterm_and_ctrl_c_bit_for_bit(launch, tmp_path, algorithm):
    line, whole, folder = f"train {algorithm} {TASKS[algorithm]} {COMMON}", tmp_path / "whole", tmp_path / "run"
    finish(launch(f"{line} --out {whole}"))
    step = 0
    for how, status in SIGNALS if algorithm in ("ppo", "dqn") else SIGNALS[:1]:
        process = launch(f"{line} --out {folder} --checkpoint-every 250")
        wait_until(lambda step=step: is_saving(folder, step), process)
        step = newest(folder)
        process.send_signal(how)
        finish(process, status)
        before, step = step, jaxrl.load(folder).steps
        assert before + (how != signal.SIGKILL) <= step < 6000
    assert "resuming" in finish(launch(f"{line} --out {folder}"))[1]

    assert_identical(*((r.state, r.policy, r.best_policy) for r in map(jaxrl.load, (folder, whole))))
    assert (folder / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
    assert len(os.listdir(folder / "checkpoints")) == 2


def test_sigterm_saves_between_checkpoints_and_the_lock_lives_as_long_as_its_holder(launch, tmp_path, capsys):
    folder = tmp_path / "run"
    line = f"train dqn {TASKS['dqn']} --backend gymnasium --processes 1 --steps 1e9 --log-every 200 --out {folder}"
    process = launch(line)
    wait_until((folder / "metrics.csv").exists, process)
    assert main(line.split()) == 2
    assert "in use by another run" in capsys.readouterr().err
    process.terminate()
    finish(process, -15)
    step = jaxrl.load(folder).steps
    assert step >= 200

    for _ in range(2):
        process = launch(f"{line} --checkpoint-every 300")
        wait_until(lambda step=step: newest(folder) > step, process)
        process.kill()
        assert f"from step {step:,}" in finish(process, -9)[1]
        step = jaxrl.load(folder).steps


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint(launch, tmp_path):
    folder = tmp_path / "run"
    line = f"train dqn CartPole-v1 --hidden 8 --buffer-size 50000 --steps 40000 --checkpoint-every 2000 --out {folder}"
    # Checkpoints are compressed, so they grow as the buffer fills.
    full = f"resource.setrlimit({resource.RLIMIT_FSIZE}, (200_000, 200_000))"
    err = finish(launch(line, before=full), 1)[1]
    assert "jaxrl: cannot write" in err
    assert 2000 <= jaxrl.load(folder).steps < 40_000
    assert not list(folder.glob("checkpoints/*.unfinished"))
    finish(launch(line.replace("2000", "40000")))
    assert jaxrl.load(folder).history["step"].tolist() == list(range(1200, 40_001, 400))


def test_a_sweep_over_two_devices_survives_kill_9(launch, tmp_path):
    line = f"sweep ppo {TASKS['ppo']} {COMMON} --hidden 64 64 --seeds 5 --grid learning-rate=1e-3,1e30"
    two = "import jax; jax.config.update('jax_num_cpu_devices', 2)"
    whole, folder = tmp_path / "whole", tmp_path / "run"
    table, _ = finish(launch(f"{line} --out {whole}", before=two))
    assert [row.split()[-1] for row in table.splitlines()] == ["diverged", "0", "5"]

    process = launch(f"{line} --out {folder} --checkpoint-every 2000", before=two)
    wait_until(lambda: newest(folder / "learning_rate=0.001,seed=1") > 2000, process)
    process.kill()
    finish(process, -9)
    assert finish(launch(f"{line} --out {folder}", before=two))[0] == table
    for member in whole.glob("learning_rate=0.001*"):
        assert_identical(*((r.state, r.history) for r in map(jaxrl.load, (member, folder / member.name))))


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "ddpg"])
def test_the_sweep_command_makes_a_device_for_each_core_and_takes_static_settings(launch, tmp_path, algorithm):
    grid = "hidden=[4,4],[4]" if algorithm == "dqn" else "tau=0.1,0.2"
    line = f"sweep {algorithm} {TASKS[algorithm]} {COMMON} --steps 200 --seeds 3 --grid {grid} --out {tmp_path / 's'}"
    out, _ = finish(launch(line, before="import atexit, jax; atexit.register(lambda: print(jax.device_count()))"))
    assert int(out.splitlines()[-1]) == cpu.cores()
    assert len(set(jaxrl.load(tmp_path / "s").history["q_value"][..., -1].ravel())) == 6


def test_ctrl_c_saves_even_if_it_has_ended_the_reader_of_the_output(launch, tmp_path):
    process = launch(f"train dqn {TASKS['dqn']} --steps 1e9 --log-every 20000 --out {tmp_path / 'run'}")
    wait_until((tmp_path / "run" / "metrics.csv").exists, process)
    process.stderr.close()
    process.stderr = None
    process.send_signal(signal.SIGINT)
    process.wait(60)
    assert jaxrl.load(tmp_path / "run").steps >= 20_000

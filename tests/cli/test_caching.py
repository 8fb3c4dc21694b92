"""The command keeps what it compiles, unless it is told not to."""

import os
import subprocess
import sys

import pytest

PROGRAM = "import sys, jax; from jaxrl.cli import main; main(); print(jax.config.jax_compilation_cache_dir)"


def run(line, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command, environment = [sys.executable, "-c", PROGRAM, *line.split()], inherited | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_a_second_run_finds_its_loop_in_the_cache(tmp_path):
    line, variables = "train ppo CartPole-v1 --steps 1 --hidden 4", {"XDG_CACHE_HOME": str(tmp_path)}
    (tmp_path / "jaxrl").mkdir()
    (tmp_path / "jaxrl" / "jit_add-0-cache").write_bytes(b"As a Python program, with no limit on the size, leaves it.")
    first, second = (run(line, **variables, JAX_LOG_COMPILES="1").stderr for _ in range(2))
    assert ["cache hit for 'jit_advance'" in log for log in (first, second)] == [False, True]
    assert list(tmp_path.glob("jaxrl/jit_advance*"))


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"JAX_ENABLE_COMPILATION_CACHE": "false"}, "None"),
        ({"JAX_COMPILATION_CACHE_DIR": "mine"}, "mine"),
        ({"XDG_CACHE_HOME": os.devnull}, "None"),
    ],
)
def test_the_users_choice_and_a_home_that_cannot_be_written_are_respected(tmp_path, monkeypatch, variables, folder):
    monkeypatch.chdir(tmp_path)
    assert run("plot absent", **{"XDG_CACHE_HOME": str(tmp_path)} | variables).stdout.split() == [folder]
    assert not (tmp_path / "jaxrl").exists()

"""The manual's route from ONNX to C, run as it is written."""

import ctypes
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import jaxrl
from tests.deploy.test_agents import CASES, assert_acts_alike, policy_of

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs/deployment.md").read_text("utf-8").partition("\n## C\n")[2]
SHELL, PROGRAM = re.findall(r"^```(?:sh|c)\n(.*?)^```", SECTION, re.DOTALL | re.MULTILINE)[:2]
_, GENERATE, COMPILE = map(shlex.split, SHELL.replace("\\\n", "").splitlines())


def generate(policy, folder):
    jaxrl.export(policy, folder / "policy.onnx")
    subprocess.run([ROOT / ".venv-c/bin" / GENERATE[0], *GENERATE[1:]], cwd=folder, check=True)


def test_the_manuals_program_prints_the_policys_action(tmp_path):
    generate(policy := policy_of(jaxrl.PPO(hidden=(8,)), jaxrl.make("CartPole-v1")), tmp_path)
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(COMPILE, cwd=tmp_path, check=True)
    assert int(subprocess.check_output([tmp_path / "a.out"])) == policy(np.float32([0, 0.5, 0.1, -1]))
    assert "malloc" not in (tmp_path / "policy.c").read_text()


def run_c(path, inputs):
    """As `run_onnx`, one row at a time."""
    graph, function = onnx.load(path).graph, ctypes.CDLL(path.with_suffix(".so")).policy
    rows = max(len(x) for x in inputs.values() if np.ndim(x))

    def allocated(each):
        tensor = each.type.tensor_type
        shape = [rows, *(axis.dim_value for axis in tensor.shape.dim[1:])]
        return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    arrays = {each.name: allocated(each) for each in (*graph.input, *graph.output)}
    for each in graph.input:
        arrays[each.name][:] = inputs[each.name]
    for row in range(rows):
        function(*(ctypes.c_void_p(x[row:].ctypes.data) for x in arrays.values()))
    return {each.name: arrays[each.name] for each in graph.output}


@pytest.mark.parametrize("name", ["ppo", "ppo-lstm", "dqn-frames", "sac"])
def test_the_c_acts_as_the_policy_does(name, tmp_path):
    generate(policy := policy_of(*CASES[name]), tmp_path)
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=tmp_path, check=True)
    assert_acts_alike(policy, tmp_path / "policy.onnx", run_c)

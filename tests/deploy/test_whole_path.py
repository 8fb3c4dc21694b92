"""The guide, run as it is written: train, see the success rate, fine-tune, export, and control from ONNX Runtime."""

import importlib
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "guide.md").read_text("utf-8")
AGED = {"efficiency": 0.6, "goal": 200}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def day(battery, act, seed):
    (obs, _), total, is_over = battery.reset(seed=seed), 0.0, False
    while not is_over:
        obs, reward, is_over, _, _ = battery.step(act(obs))
        total += reward
    return total


def test_from_a_simulator_in_raw_units_to_a_controller_without_jax(tmp_path, monkeypatch, capsys, run_onnx):
    def run(line):
        capsys.readouterr()
        assert main(shlex.split(line)[1:]) == 0
        return capsys.readouterr()

    def score(folder, flags):
        return json.loads(run(f"jaxrl eval {folder} --task battery.py:Battery --seed 7 --json {flags}").out)

    simulator, controller = blocks("py")
    train, evaluate, fine_tune, export = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    (tmp_path / "battery.py").write_text(simulator)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    out, err = run(train)
    assert err == ""
    assert float(re.search(r"success rate (\d+)%", out)[1]) >= 90
    first = jaxrl.load("runs/new", env=jaxrl.make("battery.py:Battery", num_envs=4)).history
    assert first["success_rate"][0] < 0.1 < 0.9 < first["success_rate"][-1]
    np.testing.assert_allclose(first["info/profit"], first["episode_return"], rtol=1e-4, atol=0.01)

    assert float(re.search(r"mean return (\S+)", run(evaluate).out)[1]) < 0
    run(fine_tune)
    second = jaxrl.load("runs/aged", env=jaxrl.make("battery.py:Battery", num_envs=4, **AGED))
    assert second.policy.obs_stats.count == first["step"][-1] + second.steps
    assert score("runs/aged", "")["mean_return"] > 100

    run(export)
    exec(controller, names := {})
    battery, policy = importlib.import_module("battery").Battery, jaxrl.load_policy("runs/aged")

    def by_onnx(obs):
        return run_onnx(tmp_path / "policy.onnx", {f"obs.{key}": [x] for key, x in obs.items()})["action"][0]

    returns = [day(battery(**AGED), by_onnx, seed) for seed in range(5)]
    assert len(set(returns)) == 5
    assert returns == pytest.approx([day(battery(**AGED), policy, seed) for seed in range(5)], rel=1e-4)
    assert returns[0] == pytest.approx(names["info"]["profit"], rel=1e-4)
    calm = score("runs/aged", "--task-settings price_noise=0 --episodes 1")["mean_return"]
    assert day(battery(**AGED, price_noise=0), by_onnx, 0) == pytest.approx(calm, rel=1e-4)

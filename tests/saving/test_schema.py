"""Damage to settings.json and sweep.json."""

import json
import shutil

import pytest

import jaxrl
from tests.saving.small_run import AGENT, ENV, RELEASED


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("backend"), "it lacks backend"),
        (lambda saved: saved["record"].pop("environment"), r"it lacks record\.environment"),
        (lambda saved: saved.update(record=[]), r"record cannot be \[\]"),
        (lambda saved: saved.update(task_settings=None), "task_settings cannot be None"),
        (lambda saved: saved.update(num_envs=2**64), "num_envs must be at most"),
        (lambda saved: saved.update(gamma=[1]), "gamma must be a number"),
        (lambda saved: saved["record"]["action_space"].pop("n"), r"record\.action_space is not a space"),
        (lambda saved: saved["record"].update(diverged=[1]), r"record\.diverged"),
        (lambda saved: saved.update(hidden=json.loads("[" * 300 + "]" * 300)), "nested more than"),
    ],
)
def test_damaged_settings_are_named(tmp_path, damage, message):
    path = shutil.copytree(RELEASED / "dqn", tmp_path / "run") / "settings.json"
    damage(saved := json.loads(path.read_text()))
    path.write_text(text := json.dumps(saved))
    for use in (jaxrl.load, jaxrl.load_policy, jaxrl.plot, lambda out: jaxrl.train(AGENT, ENV, steps=1, out=out)):
        with pytest.raises(ValueError, match=rf"settings\.json is damaged.*{message}"):
            use(path.parent)
    assert path.read_text() == text


@pytest.mark.parametrize("axes", ['{"seed": 3}', '{"seed": [[0]]}', '{"seed": [0], "gamma": []}', "[" * 5000], ids=len)
def test_damaged_axes_are_named(tmp_path, axes):
    (tmp_path / "sweep.json").write_text(f'{{"format": 1, "axes": {axes}}}')
    with pytest.raises(ValueError, match=r"sweep\.json is damaged"):
        jaxrl.load(tmp_path)

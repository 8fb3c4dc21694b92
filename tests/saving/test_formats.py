"""Runs that each format version wrote must load for ever. Never write the folders in formats/ again."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import BUILT_IN
from jaxrl.envs import wrappers
from jaxrl.storage import archive, array_names, files
from jaxrl.storage.fingerprint import describe
from tests.helpers import RELEASED_ALGORITHMS, assert_identical, close
from tests.saving.write_format import OFFLINE, RUNS, behaviour, expectations

FORMATS = [Path(__file__).with_name("formats") / str(version) for version in range(1, files.FORMAT + 1)]


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize("algorithm", [*dict.fromkeys(RELEASED_ALGORITHMS) | RUNS | OFFLINE])
def test_a_saved_run_acts_as_it_did(folder, algorithm):
    expected = expectations(folder)[algorithm]
    result = jaxrl.load(folder / algorithm)
    assert (result.steps, result.history["step"].tolist()) == (64, [32, 64])
    if "behaviour" in expected:
        for policy in (result.policy, jaxrl.load_policy(folder / algorithm)):
            close(behaviour(result, policy), expected["behaviour"], 1e-4)
        return
    obs = np.array(expected["obs"])
    close(result.agent.value(result.state.learner, obs), np.array(expected["values"]), 1e-4)
    for policy in (result.policy, jaxrl.load_policy(folder / algorithm)):
        close(policy(obs), np.array(expected["actions"]), 1e-4)


def test_every_agent_has_a_saved_run():
    assert {kind.__name__.lower() for kind in BUILT_IN} <= expectations(FORMATS[-1]).keys()


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_saved_run_goes_on_and_a_saved_sweep_loads(folder, tmp_path):
    expected = expectations(folder)
    saved = jaxrl.load(shutil.copytree(folder / "dqn", tmp_path / "run"))
    with pytest.warns(UserWarning, match="extending"):
        history = jaxrl.train(saved.agent, saved.env, steps=72, log_every=32, out=saved.folder).history
    close(history["loss"], np.array(expected["dqn extended to 72"]), 1e-3)
    close(jaxrl.load(folder / "sweep").returns, np.array(expected["sweep"]))


def test_wrappers_keep_the_names_that_folders_know_them_by():
    env = wrappers.frame_stack(wrappers.time_feature(jaxrl.make("HighLow-v0", max_episode_steps=9)), 2)
    env = wrappers.transform_observation(wrappers.action_repeat(env, 3), jax.numpy.tanh)
    env = jaxrl.rewards.with_reward(wrappers.transform_reward(env, jax.numpy.sign), len)
    stored = {"class": "HighLow", "horizon": 25.0}
    for name, fields in {
        "_TimeFeature": {"limit": 9},
        "_FrameStack": {"frames": 2},
        "_ActionRepeat": {"repeats": 3, "limit": 9},
        "_TransformObservation": {"function": "tanh"},
        "_TransformReward": {"function": "sign"},
        "_WithReward": {"reward": {"class": "Function", "function": "len", "version": "object"}},
    }.items():
        stored = {"class": name, "inner": stored} | fields
    assert describe(env.task) == stored


def test_a_field_that_is_newer_than_a_folder_had_its_default_there(tmp_path):
    folder = shutil.copytree(FORMATS[0] / "dqn", tmp_path / "run")
    saved = json.loads((folder / "settings.json").read_text())
    del saved["double"], saved["record"]["environment"]["task"]["dt"]
    older = {"epsilon": "linear(start=1.0, end=0.05, until=0.2)", "sampler": "prioritized(alpha=0.6)"}
    (folder / "settings.json").write_text(json.dumps(saved | older))
    result = jaxrl.load(folder)
    assert (result.agent, result.env.task) == (RUNS["dqn"][0], jaxrl.envs.CartPole())
    with pytest.raises(ValueError, match=r"dt is 0\.02 there, but 0\.5 here"):
        jaxrl.load(folder, env=result.env.replace(task=jaxrl.envs.CartPole(dt=0.5)))


def test_a_run_loads_whether_x64_is_on_or_off(tmp_path):
    expected = expectations(FORMATS[0])["ppo"]
    obs = np.array(expected["obs"])
    with jax.enable_x64():
        saved = jaxrl.load(FORMATS[0] / "ppo")
        for policy in (saved.policy, jaxrl.load_policy(FORMATS[0] / "ppo")):
            close(policy(obs), np.array(expected["actions"]), 1e-4)
        arrays = array_names.flatten(saved.state)
        assert any(array.dtype.itemsize == 8 for array in arrays.values())
        folder = shutil.copytree(FORMATS[0] / "ppo", tmp_path / "run")
        notes = archive.read(folder / "checkpoints/64")[1]
        shutil.rmtree(folder / "checkpoints")
        archive.write(folder / "checkpoints/64", arrays, notes)
    assert_identical(jaxrl.load(folder).state, jaxrl.load(FORMATS[0] / "ppo").state)

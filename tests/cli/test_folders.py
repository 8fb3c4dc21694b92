"""The commands that write and read run folders."""

import json
import re
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from PIL import Image

import jaxrl as library
from tests.cli.test_commands import jaxrl
from tests.data.cases import FLAT, drawn
from tests.helpers import KEY, RELEASED_ALGORITHMS, assert_identical, close, contents
from tests.saving.small_run import RELEASED
from tests.saving.stored_runs import observations

FLAGS = "--steps 100 --num-envs 1 --hidden 4 --warmup-steps 10 --buffer-size 50 --batch-size 4 --eval-episodes 10"
DQN = f"dqn CartPole-v1 {FLAGS} --normalize-observations --n-step 1 --gamma 0.99 --updates 1 --no-dueling"
shared = pytest.mark.xdist_group("saving")


@pytest.mark.parametrize("algorithm", RELEASED_ALGORITHMS)
def test_eval_and_export_use_the_saved_policy(capsys, tmp_path, algorithm):
    folder = RELEASED / algorithm
    result = library.load(folder)
    status, out, _ = jaxrl(capsys, f"eval {folder} --episodes 3 --seed 5 --json")
    assert json.loads(out).keys() == {"mean_return", "std_return", "episodes", "returns", "lengths"}
    close(json.loads(out)["mean_return"], library.evaluate(result.policy, result.env, episodes=3, seed=5).mean_return)
    assert (status, jaxrl(capsys, f"export {folder} --best --out {tmp_path / 'new' / 'p.jax'}")[0]) == (0, 0)
    call, policy = jax.export.deserialize(bytearray((tmp_path / "new" / "p.jax").read_bytes())).call, result.best_policy
    obs, memory = observations(result.env.observation_space, 4), policy.init_memory(KEY, 4)
    if not jax.tree.leaves(memory):
        jax.tree.map(close, call(obs), policy(obs))
    else:
        context = tuple(jax.tree.leaves(memory)), np.zeros(4, bool), np.zeros(4, "f"), np.uint32(0)
        close(call(obs, *context)[0], policy.act(KEY, memory, obs).action)


def test_a_saved_runs_skills_are_drawn(capsys, tmp_path):
    assert jaxrl(capsys, f"plot {RELEASED / 'dads'} --skills --out {tmp_path / 'skills.svg'}")[0] == 0
    assert "skill 3" in (tmp_path / "skills.svg").read_text()
    assert "needs the policy of a DADS run" in jaxrl(capsys, f"plot {RELEASED / 'dqn'} --skills")[2]


@pytest.mark.parametrize("algorithm", RELEASED_ALGORITHMS)
def test_saved_settings_are_a_config_file(algorithm):
    saved = library.load(RELEASED / algorithm)
    config = library.presets.load(algorithm, saved.settings["task"], file=saved.folder / "settings.json")
    assert (config.agent, config.env, config.options["steps"]) == (saved.agent, saved.env, 64)


@shared
@pytest.mark.filterwarnings("default::UserWarning")
def test_train_saves_repeats_from_its_settings_extends_and_plots(capsys, tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    assert jaxrl(capsys, f"train {DQN} --task-settings gravity=5 --seed 3 --out {first} --tensorboard")[0] == 0
    again = f"train dqn CartPole-v1 --config {first / 'settings.json'} --out {second}"
    assert jaxrl(capsys, again)[0] == 0
    assert_identical(library.load(first).state, library.load(second).state)
    assert library.load(second).env.task.gravity == 5
    assert list(first.glob("tensorboard/events.*"))

    status, _, err = jaxrl(capsys, f"{again} --steps 1_20")
    assert status == 0
    assert re.fullmatch(r"jaxrl: resuming .* from step 100\.\njaxrl: extending the run to 120 steps; .*\n", err)
    assert jaxrl(capsys, f"{again} --gamma 0.5")[::2] == (
        2,
        f"jaxrl: {second} holds a run with other settings: gamma is 0.99 there, but 0.5 here. To go on with it, "
        "give the agent gamma=0.99 (as flags: --gamma=0.99); or choose another folder.\n",
    )

    assert jaxrl(capsys, f"plot {tmp_path} --metric loss --out {tmp_path / 'curves.png'}")[0] == 0
    assert (
        jaxrl(capsys, f"eval {RELEASED / 'dqn'} --backend gymnasium --episodes 2 --video {tmp_path / 'a.gif'}")[0] == 0
    )
    with Image.open(tmp_path / "curves.png") as curves, Image.open(tmp_path / "a.gif") as video:
        assert (curves.size, video.size) == ((1050, 600), (600, 400))


def test_an_id_with_a_colon_must_be_given_again(capsys, tmp_path):
    name = "gymnasium.envs:CartPole-v1"
    assert (
        jaxrl(capsys, f"train ppo {name} --steps 8 --rollout-length 8 --hidden 4 --eval-episodes 1 --out {tmp_path}")[0]
        == 0
    )
    status, _, err = jaxrl(capsys, f"eval {tmp_path}")
    assert (status, err.endswith("give --task.\n")) == (2, True)
    assert jaxrl(capsys, f"eval {tmp_path} --task {name} --episodes 1")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval {tmp}", "is not a run's folder"),
        ("export {tmp}/absent", "is not a run's folder"),
        ("eval {saved}/sweep", "holds a sweep; choose one of its members"),
        ("eval {saved}/dqn --episodes 0", "episodes must be at least 1"),
        ("export {saved}/dqn --out {tmp}", "is a folder"),
        ("eval {tmp}/\x1b[2J", r"/\x1b[2J is not a run's folder"),
        ("eval {saved}/dqn --episodes 2147483648", "episodes must be at most 2,147,483,647"),
        ("train ppo CartPole-v1 --max-episode-steps 1e19", "max_episode_steps must be at most"),
        ("train ppo CartPole-v1 --num-envs 1e19", "num_envs must be at most"),
        ("train ppo CartPole-v1 --memory gru --memory-size 1e19", "memory_size must be at most"),
        ("train dqn CartPole-v1 --warmup-steps 1e19 --steps 1e19", "warmup_steps, in iterations, must be at most"),
        ("sweep ppo CartPole-v1 --seeds 1e19", "seeds and grid make over"),
        ("train dqn CartPole-v1 --buffer-size 1e19", "lower buffer_size"),
        ("plot {tmp}", "holds no run"),
        ("plot {saved}/dqn --metric los", "did you mean 'loss'"),
        ("train ppo CartPole-v1 --tensorboard", "needs --out"),
        ("train ppo CartPole-v1 --checkpoint-every 5", "needs out"),
        ("train ppo CartPole-v1 --config {saved}/dqn/settings.json", "are for dqn, not ppo"),
        ("train ppo CartPole-v1 --task-settings gravty=1", "did you mean 'gravity'"),
        ("train ppo CartPole-v1 --minibatches 7 --out {tmp}", "must divide"),
        ("sweep ppo CartPole-v1 --grid gamma", "NAME=VALUES"),
        ("sweep ppo CartPole-v1 --point gamma", "--point takes each setting once"),
        ("sweep ppo CartPole-v1 --tensorboard", "needs --out"),
        ("plot {saved}/dqn --labels a b", "labels has 2 names"),
        ("compare ppo dqn --tasks Pendulum-v1 --steps 9 --out {tmp}/a", "dqn on Pendulum-v1: "),
        ("compare ppo ppo --tasks Chain-v0 --steps 9", "given twice"),
        ("compare ppo --tasks Chain-v0 --steps 9 --set pp.gamma=1", "did you mean 'ppo'"),
        ("compare ppo --tasks Chain-v0 --steps 9 --baselines Chain=0,1", "has none for 'Chain-v0'"),
        ("compare ppo --tasks Chain-v0 --steps 9 --baselines Chain-v0=1,1", "above low"),
        ("compare ppo --tasks Chain-v0 --steps 9 --table {tmp}/a.doc", "unknown table format"),
        ("compare ppo --tasks Chain-v0 --steps 9 --figure {tmp}/a.doc", "unknown figure format"),
        ("sweep ppo CartPole-v1 --grid gama=1,0", "did you mean 'gamma'"),
    ],
)
def test_bad_input_gets_one_line_and_claims_no_folder(capsys, tmp_path, line, message):
    status, out, err = jaxrl(capsys, line.format(tmp=tmp_path, saved=RELEASED))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert contents(tmp_path) == {}


def test_paths_stay_put_when_making_the_task_changes_the_working_directory(capsys, tmp_path, monkeypatch):
    def wandering(**settings):
        monkeypatch.chdir(tmp_path / "elsewhere")
        return gymnasium.make("CartPole-v1").unwrapped

    def train(agent, env, *, out, prefill, **options):
        raise ValueError(f"{Path(out).absolute()} {len(prefill)}")

    (tmp_path / "elsewhere").mkdir()
    library.data.save(tmp_path / "a.npz", drawn(FLAT)[:1])
    monkeypatch.setitem(gymnasium.registry, "Wandering-v0", EnvSpec("Wandering-v0", wandering))
    monkeypatch.setattr(library.training, "train", train)
    monkeypatch.chdir(tmp_path)
    assert jaxrl(capsys, "train dqn Wandering-v0 --out run --prefill a.npz")[2] == f"jaxrl: {tmp_path / 'run'} 1\n"

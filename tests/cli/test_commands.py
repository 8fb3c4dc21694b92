"""The `jaxrl` command."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.cli import main
from tests.helpers import ALGORITHMS


def jaxrl(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def test_the_installed_command_solves_cartpole_and_prints_one_line_into_a_pipe():
    command = [Path(sys.executable).with_name("jaxrl"), "train", "ppo", "CartPole-v1"]
    defaults = os.environ | {"XLA_FLAGS": ""}
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True, env=defaults).stdout.splitlines()
    assert float(re.search(r"mean return (\S+) over 100 episodes", line)[1]) >= 475


def test_flags_override_the_file_and_reach_the_run(capsys, tmp_path):
    (tmp_path / "run.toml").write_text("steps = 9999\nwarmup-steps = 0\neval_episodes = 3\n")
    flags = "--steps 2e2 --eval_every 100 --hidden 8 8 --no-double"
    status, out, _ = jaxrl(capsys, f"train DQN GridWorld-2x2-v0 --config {tmp_path / 'run.toml'} {flags}")
    assert status == 0
    assert re.fullmatch(r"step 100: .*\nstep 200: .*\nDQN .* over 3 episodes, after 200 steps .*\n", out)


def test_a_run_that_diverges_exits_with_one(capsys):
    status, _, err = jaxrl(
        capsys, "train dqn GridWorld-2x2-v0 --warmup-steps 0 --hidden 8 8 --no-double --learning-rate 1e30"
    )
    assert status == 1
    assert re.fullmatch(r"jaxrl: loss became NaN or infinite at step \d+; .*\n", err)


def test_the_list_shows_who_can_act_where(capsys):
    able = "appo crossq* ddpg* droq* memoryddpg ppo* redq* sac* td3* tqc* xqc"
    assert re.search(rf"Pendulum-v1 +{re.escape(able)}\n", jaxrl(capsys, "list")[1])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_that_is_not_code_is_a_flag(capsys, algorithm):
    with pytest.raises(SystemExit, match="0"):
        main(["train", algorithm, "--help"])
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    settings = {field.name.replace("_", "-") for field in dataclasses.fields(ALGORITHMS[algorithm]) if field.init}
    assert settings - flags == settings & {"network", "actor-network", "critic-network", "extra-loss", "expert"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train pppo CartPole-v1", "did you mean 'ppo'"),
        ("train ppo Cartpol-v1", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --learning-rat 1", "did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --n-steps 8", "did you mean '--rollout-length'?"),
        ("train dqn CartPole-v1 --n_steps 3", "did you mean '--n-step'?"),
        ("train ppo CartPole-v1 --lr 1", "did you mean '--learning-rate'?"),
        ("train ppo CartPole-v1 --batch-size 8", "'--minibatches'? It counts the minibatches"),
        ("train sac Pendulum-v1 --use-sde", "Stable-Baselines3 has that"),
        ("train ppo CartPole-v1 --max-seconds 0", "max_seconds must be above 0"),
        ("train ppo CartPole-v1 --curriculum gravity=lineer(start=1)", "did you mean 'linear'"),
        ("train ppo CartPole-v1 --curriculum gravty=1", "did you mean 'gravity'"),
        ("train ppo CartPole-v1 --learning-rate -1e-3", "learning_rate must be at least 0"),
        ("train ppo CartPole-v1 --steps many", "steps must be a whole number"),
        ("train ppo CartPole-v1 --minibatches 7", "must divide"),
        ("train ppo CartPole-v1 --config absent.toml", "absent.toml: No such file"),
        ("train ppo", "required: task"),
        ("train dqn Pendulum-v1", "use APPO, CrossQ, DDPG, DroQ, MemoryDDPG, PPO, REDQ, SAC, TD3, TQC or XQC"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(capsys, line, message):
    status, out, err = jaxrl(capsys, line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [("ppo", "ent_coef", "entropy_coef"), ("sac", "ent_coef", "alpha"), ("td3", "train_freq", "rollout_length")],
)
def test_a_keyword_of_stable_baselines_is_pointed_to_ours(algorithm, theirs, ours):
    with pytest.raises(TypeError, match=f"did you mean '{ours}'"):
        ALGORITHMS[algorithm](**{theirs: 1})


def test_a_gymnasium_task_trains_in_subprocesses(capsys):
    flags = (
        "--steps 64 --num-envs 2 --processes 1 --rollout-length 8 --max-episode-steps 5 --eval-episodes 2 --hidden 8"
    )
    status, out, _ = jaxrl(capsys, f"train ppo CliffWalking-v1 {flags}")
    assert status == 0
    assert -500 <= float(re.search(r"mean return (\S+) over 2 episodes, after 64 steps", out)[1]) <= -5


@pytest.mark.parametrize(
    ("task", "package", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("HalfCheetah-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("CartPole-v1 --backend envpool", "envpool", "envpool"),
        ("Breakout-MinAtar", "gymnax", "gymnax"),
        ("classic/rps-v2 --backend pettingzoo", "pettingzoo", "pettingzoo"),
        ("ant --backend brax", "brax", "brax"),
        ("CartpoleBalance --backend playground", "mujoco_playground", "playground"),
    ],
)
def test_a_missing_extra_gets_its_install_command(capsys, monkeypatch, task, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, err = jaxrl(capsys, f"train ppo {task}")
    assert status == 2
    assert err.endswith(f"pip install '.[{extra}]'\n")


def test_the_last_evaluation_can_be_skipped(capsys, monkeypatch):
    monkeypatch.delattr("jaxrl.cli.evaluating.watched_evaluation")
    status, out, _ = jaxrl(capsys, "train ppo CartPole-v1 --steps 1 --eval-episodes 0")
    assert (status, out.startswith("PPO on CartPole-v1: after")) == (0, True)
    assert "eval_episodes must be at least 1" in jaxrl(capsys, "sweep ppo CartPole-v1 --eval-episodes 0")[2]


def test_compare_refuses_agents_that_would_not_be_scored_alike(capsys):
    for setting in ("steps=64", "task_settings=gravity=1", "max_episode_steps=5", "eval_episodes=1"):
        status, _, err = jaxrl(capsys, f"compare ppo b=ppo --tasks CartPole-v1 --steps 32 --set b.{setting}")
        assert (status, "b on CartPole-v1: it would not be scored as ppo is" in err) == (2, True)

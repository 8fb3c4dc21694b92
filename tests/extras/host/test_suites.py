"""The real MiniGrid, MinAtar and highway-env."""

import subprocess
import sys

import gymnasium
import pytest

import jaxrl
from jaxrl.cli import main
from tests import contract


class WithoutMission(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return {"image": obs["image"], "direction": obs["direction"]}


@pytest.mark.parametrize(
    ("name", "options", "limit", "steps"),
    [
        ("MiniGrid-LavaGapS5-v0", {"max_steps": 12}, 12, 100),
        ("MinAtar/Breakout-v1", {"max_episode_steps": 12}, 12, 100),
        ("highway-fast-v0", {"config": {"duration": 7, "vehicles_count": 8}}, 7, 30),
    ],
)
def test_the_contract(name, options, limit, steps):
    has_text = name.startswith("MiniGrid")
    env = jaxrl.make(name, num_envs=2, drop_keys=["mission"] if has_text else [], processes=int(has_text), **options)

    def plain(lane, seeds):
        raw = gymnasium.make(name, disable_env_checker=True, **options)
        return contract.Plain(WithoutMission(raw) if has_text else raw, seeds[lane])

    assert contract.endings(contract.check(env, plain, steps=steps), limit) == {"terminated", "truncated"}


@pytest.mark.parametrize("name", ["MiniGrid-Empty-5x5-v0", "MinAtar/Breakout-v1", "highway-fast-v0"])
def test_the_usual_id_trains_in_a_process_that_has_imported_nothing(name):
    flags = "--steps 16 --num-envs 1 --rollout-length 16 --epochs 1 --eval-episodes 1 --no-progress"
    done = subprocess.run(
        [sys.executable, "-m", "jaxrl", "train", "ppo", name, *flags.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "mean return" in done.stdout


def test_a_mission_names_the_flag_that_leaves_it_out(capsys):
    assert main(["train", "ppo", "BabyAI-GoToRedBall-v0"]) == 2
    assert "--drop-keys mission" in capsys.readouterr().err


def test_a_typo_finds_the_packages_own_id():
    with pytest.raises(ValueError, match="did you mean 'MinAtar/Breakout-v1'"):
        jaxrl.make("MinAtar/Brekout-v1")


def test_fetch_on_a_mujoco_that_is_too_new_says_so():
    with pytest.raises(ValueError, match=r"need MuJoCo 3.11 or older.*\[robotics\]"):
        jaxrl.make("FetchReach-v4")


def test_envpools_minigrid_drops_its_mission_too():
    env = jaxrl.make("MiniGrid-Empty-5x5-v0", backend="envpool", num_envs=2, drop_keys="mission")
    assert sorted(contract.record(env, 5)[0][0][0].obs) == ["direction", "image"]

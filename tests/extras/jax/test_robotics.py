"""The real Gymnasium-Robotics, on the MuJoCo that its extra installs."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import jaxrl
from tests import contract

# The goal is one cell away from the start, so that random play sometimes reaches it.
MAZE = {"maze_map": [[1, 1, 1, 1], [1, "r", "g", 1], [1, 1, 1, 1]], "continuing_task": False}


@pytest.mark.parametrize(
    ("name", "options", "limit", "endings"),
    [("FetchReach-v4", {}, 10, {"truncated"}), ("PointMaze_UMaze-v3", MAZE, 190, {"terminated", "truncated"})],
)
def test_the_contract(name, options, limit, endings):
    env = jaxrl.make(name, num_envs=2, max_episode_steps=limit, **options)

    def plain(lane, seeds):
        return contract.Plain(gymnasium.make(name, max_episode_steps=limit, **options), seeds[lane])

    assert contract.endings(contract.check(env, plain, steps=5 * limit), limit) == endings


def test_the_usual_id_trains_in_a_process_that_has_imported_nothing():
    flags = "--steps 60 --warmup-steps 50 --buffer-size 100 --batch-size 8 --hidden 8 --eval-episodes 1 --no-progress"
    done = subprocess.run(
        [sys.executable, "-m", "jaxrl", "train", "sac", "FetchReach-v4", *flags.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "mean return" in done.stdout


@pytest.mark.parametrize(
    ("name", "options"), [("FetchReach-v4", {}), ("PointMaze_UMaze-v3", MAZE), ("FrankaKitchen-v1", {})]
)
def test_hindsight_reproduces_the_real_tasks(name, options):
    agent = jaxrl.DDPG(hindsight=jaxrl.replay.Hindsight(), hidden=(8,), batch_size=8, warmup_steps=80, buffer_size=200)
    history = jaxrl.train(agent, jaxrl.make(name, max_episode_steps=40, **options), steps=100).history
    assert np.isfinite(history["critic_loss"][-1])

"""Write the runs that test_formats.py loads. For a new format version: python -m tests.saving.write_format"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np

import jaxrl
from jaxrl.training.saving import files

SMALL = {"hidden": (4,), "normalize_observations": True, "normalize_rewards": True}
REPLAY = SMALL | {"warmup_steps": 8, "buffer_size": 24, "batch_size": 4, "n_step": 2}
RUNS = {
    "ppo": (
        jaxrl.PPO(**SMALL, rollout_length=4, learning_rate=jaxrl.schedules.Linear(start=0.01, end=0)),
        "Pendulum-v1",
    ),
    "dqn": (jaxrl.DQN(**REPLAY, dueling=True, sampler=jaxrl.replay.Prioritized()), "CartPole-v1"),
    "sac": (jaxrl.SAC(**REPLAY), "Pendulum-v1"),
    "ddpg": (jaxrl.DDPG(**REPLAY, noise=jaxrl.exploration.OrnsteinUhlenbeck()), "MountainCarContinuous-v0"),
    "td3": (jaxrl.TD3(**REPLAY), "Pendulum-v1"),
}


def main():
    folder, expected = Path(__file__).with_name("formats") / str(files.FORMAT), {}
    folder.mkdir(parents=True)
    for name, (agent, task) in RUNS.items():
        env = jaxrl.make(task, num_envs=2, max_episode_steps=12)
        result = jaxrl.train(agent, env, steps=64, log_every=32, eval_every=32, out=folder / name)
        obs = np.random.default_rng(0).uniform(-1, 1, (4, *env.observation_space.shape)).round(2)
        values = agent.value(result.state.learner, obs)
        expected[name] = {"obs": obs.tolist(), "actions": result.policy(obs).tolist(), "values": values.tolist()}

    agent, env = RUNS["dqn"][0], jaxrl.make("CartPole-v1", num_envs=2, max_episode_steps=12)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        longer = jaxrl.train(agent, env, steps=72, log_every=32, out=shutil.copytree(folder / "dqn", f"{scratch}/run"))
    expected["dqn extended to 72"] = longer.history["loss"].tolist()
    sweep = jaxrl.sweep(agent, env, steps=16, seeds=1, grid={"gamma": [0.5, 0.9]}, out=folder / "sweep")
    (folder / "expected.json").write_text(json.dumps(expected | {"sweep": sweep.returns.tolist()}) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for marker in folder.rglob("commit_success.txt"):  # Orbax notes the folder's path there.
        marker.write_text("")


if __name__ == "__main__":
    main()

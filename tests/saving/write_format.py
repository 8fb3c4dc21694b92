"""Write the runs that test_formats.py loads. For a new format version: python -m tests.saving.write_format"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.training.saving import files

SMALL = {"hidden": (4,), "normalize_observations": True, "normalize_rewards": True}
REPLAY = SMALL | {"warmup_steps": 8, "buffer_size": 24, "batch_size": 4, "n_step": 2}
MEMORY = {"memory_size": 2, "sequence_length": 2, "feed_action": True, "feed_reward": True}
RUNS = {
    "ppo": (
        jaxrl.PPO(**SMALL, rollout_length=4, learning_rate=jaxrl.schedules.Linear(start=0.01, end=0)),
        "Pendulum-v1",
    ),
    "dqn": (jaxrl.DQN(**REPLAY, dueling=True, sampler=jaxrl.replay.Prioritized()), "CartPole-v1"),
    "sac": (jaxrl.SAC(**REPLAY), "Pendulum-v1"),
    "ddpg": (jaxrl.DDPG(**REPLAY, noise=jaxrl.exploration.OrnsteinUhlenbeck()), "MountainCarContinuous-v0"),
    "td3": (jaxrl.TD3(**REPLAY), "Pendulum-v1"),
    "memoryddpg": (
        jaxrl.MemoryDDPG(**SMALL, warmup_steps=8, buffer_size=24, batch_size=4, memory_size=2, sequence_length=2),
        "Pendulum-v1",
    ),
    "appo": (jaxrl.APPO(**SMALL, rollout_length=4), "CartPole-v1"),
    "ppo-lstm": (jaxrl.PPO(**SMALL, **MEMORY, memory="lstm", rollout_length=4), "CartPole-v1"),
    "sac-gru": (jaxrl.SAC(**REPLAY, **MEMORY, memory="gru", burn_in=1), "Pendulum-v1"),
}
OFFLINE = {"marwil": (jaxrl.MARWIL(**SMALL, batch_size=4), "CartPole-v1")}


def has_memory(result):
    return bool(jax.tree.leaves(result.policy.init_memory(jax.random.key(0), 1)))


def behaviour(result, policy):
    """Of a policy with memory: what it carries and does along fixed observations."""
    obs = np.random.default_rng(0).uniform(-1, 1, (3, 1, *result.env.observation_space.shape)).astype("f")
    key, seen = jax.random.key(0), []
    memory, act = policy.init_memory(key, 1), jax.jit(policy.act)
    for each in obs:
        decision = act(key, memory, each, last_reward=np.ones(1, "f"))
        memory = decision.memory
        seen += [number for leaf in jax.tree.leaves((decision.action, memory)) for number in leaf.ravel().tolist()]
    return seen


def main():
    folder, expected = Path(__file__).with_name("formats") / str(files.FORMAT), {}
    folder.mkdir(parents=True)
    for name, (agent, task) in (RUNS | OFFLINE).items():
        env = jaxrl.make(task, num_envs=2, max_episode_steps=12)
        options = {"steps": 64, "log_every": 32, "eval_every": 32, "out": folder / name}
        if name in OFFLINE:
            result = jaxrl.train_offline(agent, jaxrl.data.record(None, env, episodes=10), env=env, **options)
        else:
            result = jaxrl.train(agent, env, **options)
        if has_memory(result):
            expected[name] = {"behaviour": behaviour(result, result.policy)}
            continue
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

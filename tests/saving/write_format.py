"""Write the runs that test_formats.py loads. For a new format or agent: python -m tests.saving.write_format"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.core import spaces
from jaxrl.storage import files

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
    "dads": (
        jaxrl.DADS(hidden=(4,), normalize_observations=True, warmup_steps=8, buffer_size=24, batch_size=4),
        "PointGoal-v0",
    ),
    "maddpg": (jaxrl.MADDPG(**REPLAY), "Spread-v0"),
    "maml": (jaxrl.MAML(hidden=(4,), normalize_observations=True, tasks=1, rollout_length=4), "PointGoal-v0"),
    "dqn-noisy": (jaxrl.DQN(**REPLAY, parameter_noise=0.1), "CartPole-v1"),
    "ppo-lstm": (jaxrl.PPO(**SMALL, **MEMORY, memory="lstm", rollout_length=4), "CartPole-v1"),
    "sac-gru": (jaxrl.SAC(**REPLAY, **MEMORY, memory="gru", burn_in=1), "Pendulum-v1"),
    "pqn": (jaxrl.PQN(**SMALL, rollout_length=4, minibatches=2), "CartPole-v1"),
    "c51": (jaxrl.C51(**REPLAY, atoms=3), "CartPole-v1"),
    "rainbow": (jaxrl.Rainbow(**REPLAY, atoms=3), "CartPole-v1"),
    "qrdqn": (jaxrl.QRDQN(**REPLAY, quantiles=3), "CartPole-v1"),
    "iqn": (jaxrl.IQN(**REPLAY, quantiles=3, cosines=2), "CartPole-v1"),
    "tqc": (jaxrl.TQC(**REPLAY, quantiles=3), "Pendulum-v1"),
    "crossq": (jaxrl.CrossQ(**REPLAY, critic_hidden=(4,)), "Pendulum-v1"),
    "redq": (jaxrl.REDQ(**REPLAY, critics=3, updates=2), "Pendulum-v1"),
    "droq": (jaxrl.DroQ(**REPLAY, updates=2), "Pendulum-v1"),
    "mappo": (jaxrl.MAPPO(**SMALL, rollout_length=4), "Spread-v0"),
    "ippo": (jaxrl.IPPO(**SMALL, rollout_length=4), "Spread-v0"),
}
OFFLINE = {
    "marwil": (jaxrl.MARWIL(**SMALL, batch_size=4), "CartPole-v1"),
    "bc": (jaxrl.BC(hidden=(4,), batch_size=4), "CartPole-v1"),
    "iql": (jaxrl.IQL(hidden=(4,), batch_size=4), "Pendulum-v1"),
    "td3bc": (jaxrl.TD3BC(hidden=(4,), batch_size=4), "Pendulum-v1"),
}


def observations(env, *batch_shape):
    rng = np.random.default_rng(0)
    return spaces.map_leaves(lambda box: rng.uniform(-1, 1, batch_shape + box.shape).astype("f"), env.observation_space)


def is_plain(result):
    """Its policy has no memory, and its agent has one value for an observation."""
    has_memory = jax.tree.leaves(result.policy.init_memory(jax.random.key(0), 1))
    return not has_memory and not isinstance(result.agent, jaxrl.BC | jaxrl.MADDPG | jaxrl.MAML | jaxrl.MAPPO)


def behaviour(result, policy):
    """What a policy carries and does along fixed observations."""
    obs = [jax.tree.map(lambda x, time=time: x[time], observations(result.env, 3, 1)) for time in range(3)]
    key, seen = jax.random.key(0), []
    memory, act = policy.init_memory(key, 1), jax.jit(policy.act)
    for each in obs:
        decision = act(key, memory, each, last_reward=np.ones(1, "f"))
        memory = decision.memory
        seen += [number for leaf in jax.tree.leaves((decision.action, memory)) for number in leaf.ravel().tolist()]
    return seen


def extended_and_swept(folder):
    agent, env = RUNS["dqn"][0], jaxrl.make("CartPole-v1", num_envs=2, max_episode_steps=12)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        longer = jaxrl.train(agent, env, steps=72, log_every=32, out=shutil.copytree(folder / "dqn", f"{scratch}/run"))
    sweep = jaxrl.sweep(agent, env, steps=16, seeds=1, grid={"gamma": [0.5, 0.9]}, out=folder / "sweep")
    return {"dqn extended to 72": longer.history["loss"].tolist(), "sweep": sweep.returns.tolist()}


def expectations(folder):
    """From the file of each release that added runs."""
    return {name: each for path in folder.glob("expected*.json") for name, each in json.loads(path.read_text()).items()}


def main():
    """Add the runs that this format's folder lacks."""
    folder = Path(__file__).with_name("formats") / str(files.FORMAT)
    folder.mkdir(parents=True, exist_ok=True)
    known, path = expectations(folder), folder / f"expected-{jaxrl.__version__}.json"
    expected = json.loads(path.read_text()) if path.exists() else {}
    for name, (agent, task) in (RUNS | OFFLINE).items():
        if name in known:
            continue
        env = jaxrl.make(task, num_envs=2, max_episode_steps=12)
        options = {"steps": 64, "log_every": 32, "eval_every": 32, "out": folder / name}
        if name in OFFLINE:
            result = jaxrl.train_offline(agent, jaxrl.data.record(None, env, episodes=10), env=env, **options)
        else:
            result = jaxrl.train(agent, env, **options)
        if not is_plain(result):
            expected[name] = {"behaviour": behaviour(result, result.policy)}
            continue
        obs = np.random.default_rng(0).uniform(-1, 1, (4, *env.observation_space.shape)).round(2)
        values = agent.value(result.state.learner, obs)
        expected[name] = {"obs": obs.tolist(), "actions": result.policy(obs).tolist(), "values": values.tolist()}

    if "sweep" not in known:
        expected |= extended_and_swept(folder)
    path.write_text(json.dumps(expected) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for marker in folder.rglob("commit_success.txt"):  # Orbax notes the folder's path there.
        marker.write_text("")


if __name__ == "__main__":
    main()

"""Agents and environments that between them take every branch of the compiled loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import jaxrl
from jaxrl import spaces
from jaxrl.envs import Step, from_jax, wrappers
from jaxrl.schedules import Exponential, Linear, Polynomial
from tests.agents.abilities import AGENTS, ONLINE


class Still(jaxrl.Record):
    """Any spaces, with ones for observations."""

    spec: jaxrl.Spec = jaxrl.static()

    observation_space = property(lambda self: self.spec.observation_space)
    action_space = property(lambda self: self.spec.action_space)

    def reset(self, key):
        return 0, jax.tree.map(jnp.ones_like, spaces.zeros(self.observation_space))

    def step(self, key, state, action):
        reward = dict.fromkeys(self.action_space, 1.0) if isinstance(self.action_space, Dict) else 1.0
        return state + 1, Step(obs=self.reset(key)[1], reward=reward, terminated=state == 2)


def still(observation_space, action_space):
    spec = jaxrl.Spec(observation_space=observation_space, action_space=action_space)
    return from_jax(Still(spec=spec), num_envs=2, max_episode_steps=9)


def task(name):
    return jaxrl.make(name, num_envs=2, max_episode_steps=9)


_SMALL = {"hidden": (5,), "rollout_length": 4, "epochs": 2, "minibatches": 2, "memory_size": 2, "tasks": 2}
_SMALL |= {"warmup_steps": 8, "buffer_size": 64, "batch_size": 4, "normalize_observations": True}
_SMALL |= {"normalize_rewards": True, "learning_rate": Linear(start=1e-3, end=0.0)}


def small(kind, **settings):
    return kind(**{f.name: _SMALL[f.name] for f in dataclasses.fields(kind) if f.init and f.name in _SMALL} | settings)


BOX, PIXELS = Box(-1.0, 2.0, (2,)), Box(0, 255, (36, 36, 1), np.uint8)
MIXED = Dict(a=Discrete(3, start=1), b=MultiDiscrete([2, 3]), c=MultiBinary(2), d=Box(0, 9, (2,), np.int32), e=BOX)
MASKED = Dict(action_mask=MultiBinary(3), seen=BOX)
JOINT = Dict(action_mask=MultiBinary((2, 3)), seen=BOX)
NESTED = Tuple([MultiDiscrete([2, 3], start=[1, 0]), MultiBinary(2), Dict(a=BOX, b=Box(-np.inf, np.inf, (2,)))])
_FED = {"feed_action": True, "feed_reward": True, "sequence_length": 2}
_PRIORITIZED = {"sampler": jaxrl.replay.Prioritized()}
_KL = {"kl_coef": 0.2, "kl_penalty_target": 0.01}

JOBS = Dict(jobs=Box(-1.0, 2.0, (3, 2)), action_mask=MultiBinary(3), clock=BOX)
PLAIN = {name: (entry.agent(_SMALL), task(entry.task)) for name, entry in AGENTS.items()}
RUNS = {name: PLAIN[name] for name in ONLINE} | {
    "ppo": (small(jaxrl.PPO, **_KL, value_clip=0.2, target_kl=0.1), still(MIXED, NESTED)),
    "ppo-lstm": (small(jaxrl.PPO, memory="lstm", **_FED, shared_network=True), still(MASKED, Discrete(3))),
    "ppo-joint": (small(jaxrl.PPO, **_KL, memory="gru", feed_action=True), still(JOINT, MultiDiscrete([2, 3]))),
    "ppo-transformer": (
        small(jaxrl.PPO, memory=jaxrl.networks.Transformer(size=2, layers=1, window=3), **_FED, shared_network=True),
        still(BOX, BOX),
    ),
    "ppo-sets": (small(jaxrl.PPO, sets=("jobs",), choose_from="jobs"), still(JOBS, Discrete(3))),
    "appo": (small(jaxrl.APPO, **_KL), still(MASKED, Discrete(3, start=1))),
    "appo-gru": (small(jaxrl.APPO, memory="gru", feed_action=True), still(BOX, NESTED)),
    "dqn": (small(jaxrl.DQN, **_PRIORITIZED, n_step=3, dueling=True), still(MASKED, Discrete(3))),
    "dqn-frames": (small(jaxrl.DQN, n_step=2), wrappers.frame_stack(still(PIXELS, Discrete(2)), 2)),
    "dqn-noisy": (small(jaxrl.DQN, parameter_noise=0.1, epsilon=Polynomial(start=1, end=0)), task("Chain-v0")),
    "dqn-gru": (small(jaxrl.DQN, memory="gru", burn_in=1, **_FED, **_PRIORITIZED), task("CartPoleNoVel-v1")),
    "dqn-mingru": (
        small(jaxrl.DQN, memory=jaxrl.networks.MinGRU(size=5, layers=1), burn_in=2, **_FED),
        task("CartPoleNoVel-v1"),
    ),
    "dqn-hindsight": (small(jaxrl.DQN, hindsight=jaxrl.replay.Hindsight(), n_step=2), task("BitFlip-v0")),
    "c51": (small(jaxrl.C51, atoms=5, sampler=jaxrl.replay.WithoutReplacement()), still(MASKED, Discrete(3))),
    "rainbow": (small(jaxrl.Rainbow, atoms=5), task("CartPole-v1")),
    "qrdqn": (small(jaxrl.QRDQN, quantiles=3, dueling=True), still(MASKED, Discrete(3))),
    "iqn": (small(jaxrl.IQN, quantiles=3, memory="gru", burn_in=1, **_FED), still(MASKED, Discrete(3))),
    "pqn": (small(jaxrl.PQN, memory="gru", **_FED), still(MASKED, Discrete(3, start=1))),
    "ddpg": (small(jaxrl.DDPG, noise=jaxrl.exploration.OrnsteinUhlenbeck(), l2_coef=0.1), task("PointMass-v0")),
    "td3": (small(jaxrl.TD3, parameter_noise=0.1, updates=2), task("Pendulum-v1")),
    "sac": (small(jaxrl.SAC, actor_learning_rate=Exponential(start=1e-3, end=1e-4, rate=0.5)), still(MIXED, BOX)),
    "sac-discrete": (small(jaxrl.SAC), still(MASKED, Discrete(3))),
    "sac-lstm": (small(jaxrl.SAC, memory="lstm", burn_in=1, **_FED), task("HighLow-v0")),
    "redq": (small(jaxrl.REDQ, critics=3), still(MASKED, Discrete(3))),
    "droq": (small(jaxrl.DroQ), still(BOX, BOX)),
    "tqc": (small(jaxrl.TQC, **_PRIORITIZED, critic_network=jaxrl.networks.SimBa(features=2)), still(BOX, BOX)),
    "crossq": (small(jaxrl.CrossQ, critic_hidden=(4,)), still(MIXED, BOX)),
    "iql": (small(jaxrl.IQL), still(MASKED, Discrete(3))),
    "td3bc": (small(jaxrl.TD3BC), still(BOX, BOX)),
    "memoryddpg": (small(jaxrl.MemoryDDPG, sequence_length=2, **_PRIORITIZED), task("PendulumNoVel-v1")),
    "memoryddpg-all": (
        small(jaxrl.MemoryDDPG, sequence_length=2, writer_loss="both", actor_loss="both", write_back=True).replace(
            saved_gradients=True, refresh_period=2, validation_share=0.25, last_step_only=True
        ),
        task("HighLow-v0"),
    ),
    "dads-continuous": (small(jaxrl.DADS, continuous_skills=True, **_PRIORITIZED), task("MountainCar-v0")),
    "maddpg": (small(jaxrl.MADDPG, n_step=2), task("Spread-v0")),
    "maddpg-discrete": (small(jaxrl.MADDPG), still(Dict(a=BOX, b=MASKED), Dict(a=BOX, b=Discrete(3)))),
    "ippo": (small(jaxrl.IPPO, memory="gru"), still(Dict(a=BOX, b=MASKED), Dict(a=BOX, b=Discrete(3)))),
    "maml": (small(jaxrl.MAML), task("PointGoal-v0").resized(4)),
}
ENVS = {name: task(name) for name in jaxrl.envs.tasks()} | {
    "coordinates": jaxrl.make("GridWorld-v0", coordinates=True, num_envs=2),
    "wrapped": wrappers.action_repeat(wrappers.frame_stack(wrappers.time_feature(task("CartPole-v1")), 2), 2),
}

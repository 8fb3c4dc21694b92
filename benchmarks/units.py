"""Default settings on tasks in other units: each feature is scaled and shifted, and the rewards are scaled."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from scoring import SEEDS, row, score, summary

import jaxrl

RUNS = [
    ("PPO", jaxrl.PPO(), "Acrobot-v1", 8, 150_000),
    ("PPO", jaxrl.PPO(), "Pendulum-v1", 8, 150_000),
    ("DQN", jaxrl.DQN(), "CartPole-v1", 1, 40_000),
    ("SAC, 64 x 64", jaxrl.SAC(hidden=(64, 64)), "Pendulum-v1", 1, 8_000),
]
UNITS = [(1.0, 0.0), (1e-4, 0.0), (10.0, 20.0), (1e4, 3e4)]


class InUnits(jaxrl.Record):
    """The features' factors are spread from half to twice `scale`."""

    task: object
    scale: float
    shift: float

    observation_space = property(lambda self: Box(-np.inf, np.inf, self.task.observation_space.shape))
    action_space = property(lambda self: self.task.action_space)

    def observe(self, obs):
        return obs * self.scale * 2 ** jnp.linspace(-1, 1, len(obs)) + self.shift

    def reset(self, key):
        state, obs = self.task.reset(key)
        return state, self.observe(obs)

    def step(self, key, state, action):
        state, step = self.task.step(key, state, action)
        return state, step.replace(obs=self.observe(step.obs), reward=self.scale * step.reward)


def main():
    row("Agent", "Task", "Steps", *(f"x {scale:g} + {shift:g}" for scale, shift in UNITS))
    for label, agent, name, num_envs, steps in RUNS:
        plain, cells = jaxrl.make(name), []
        for scale, shift in UNITS:
            task = InUnits(task=plain.task, scale=scale, shift=shift)
            env = jaxrl.envs.from_jax(task, num_envs=num_envs, max_episode_steps=plain.max_episode_steps)
            policies = (jaxrl.train(agent, env, steps=steps, seed=seed, progress=False).policy for seed in SEEDS)
            cells.append(summary([score(policy, env) / scale for policy in policies]))
        row(label, name, f"{steps:,}", *cells)


if __name__ == "__main__":
    main()

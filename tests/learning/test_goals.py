"""Hindsight replay reaches goals that plain replay does not."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary

import jaxrl
from tests.helpers import assert_identical, stop_at

BITS = 12
AGENT = jaxrl.DQN(hidden=(128,), gamma=0.9, batch_size=64, learning_rate=2e-3, target_period=50, dueling=True)
WITH_HINDSIGHT = AGENT.replace(hindsight=jaxrl.replay.Hindsight())


class PythonBitFlip(gymnasium.Env):
    observation_space = Dict(achieved_goal=MultiBinary(BITS), desired_goal=MultiBinary(BITS))
    action_space = Discrete(BITS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        obs, given = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, (self.bits, self.goal, {})
        return obs, self.compute_reward(*given), self.compute_terminated(*given), False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal.tolist() == desired_goal.tolist()


IN_JAX = jaxrl.make("BitFlip-v0", bits=BITS, num_envs=8)
IN_PYTHON = jaxrl.envs.from_gymnasium(PythonBitFlip, num_envs=8, max_episode_steps=BITS)


def success(agent, env):
    policy = jaxrl.train(agent, env, steps=24_000).policy
    return np.mean(jaxrl.evaluate(policy, IN_JAX, episodes=200).returns > -BITS)


@pytest.mark.parametrize("env", [IN_JAX, IN_PYTHON], ids=["jax", "python"])
def test_dqn_flips_the_bits_with_hindsight(env):
    assert success(WITH_HINDSIGHT, env) > 0.9


def test_and_not_without():
    assert success(AGENT, IN_JAX) < 0.1


def test_a_run_with_hindsight_resumes_bit_for_bit(tmp_path):
    options = {"steps": 2000, "log_every": 200}
    jaxrl.train(WITH_HINDSIGHT, IN_JAX, **options, out=tmp_path, callbacks=[stop_at(1400)])
    saved = jaxrl.load(tmp_path)
    resumed = jaxrl.train(saved.agent, saved.env, **options, out=tmp_path)
    assert_identical(resumed.state, jaxrl.train(WITH_HINDSIGHT, IN_JAX, **options).state)

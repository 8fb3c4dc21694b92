"""Short runs on tasks that cannot be solved without memory. benchmarks/memory.py has the full ones."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

import jaxrl
from benchmarks import probes
from benchmarks.repeat_previous import RepeatPrevious
from jaxrl import exploration, presets, replay
from jaxrl.envs import from_gymnasium, from_jax
from jaxrl.networks import Transformer
from tests.helpers import stop_at


def score(agent, env, steps):
    result = jaxrl.train(agent, env, steps=steps, progress=False)
    return jaxrl.evaluate(result.policy, env, episodes=50).mean_return


@pytest.mark.parametrize(
    ("algorithm", "task", "steps", "least"),
    [
        ("ppo", "CartPoleNoVel-v1", 60_000, 200),  # Without memory, about 40.
        ("dqn", "CartPoleNoVel-v1", 40_000, 200),
        ("sac", "PendulumNoVel-v1", 40_000, -300),  # Without memory, about -1200.
    ],
)
def test_a_preset_learns_with_the_velocities_hidden(algorithm, task, steps, least):
    config = presets.load(algorithm, task)
    assert score(config.agent, config.env, steps) > least


SMALL = {"hidden": (32,), "memory_size": 8, "batch_size": 64, "buffer_size": 4096, "warmup_steps": 256}
NOISY = SMALL | {"noise": exploration.OrnsteinUhlenbeck(scale=0.5), "learning_rate": 3e-3, "sequence_length": 4}


@pytest.mark.parametrize("agent", [jaxrl.DDPG(**NOISY, memory="gru"), jaxrl.TD3(**NOISY, memory="lstm")])
def test_seeds_of_a_deterministic_agent_learn_a_short_high_low_in_one_sweep(agent):
    env = jaxrl.make("HighLow-v0", horizon=4, num_envs=8)
    assert (jaxrl.sweep(agent, env, steps=12_000, seeds=2, progress=False).returns > 0.9).all()


def test_replay_without_stored_states_teaches_a_transformer_to_recall_beyond_a_sequence():
    """The card is 3 steps back, in the burn-in. With none the return is -0.45, and with no gradient there -0.16."""
    memory, env = Transformer(size=16, layers=1, window=4), from_jax(RepeatPrevious(decks=1, k=4), num_envs=16)
    settings = {"sequence_length": 2, "burn_in": 0, "gamma": 0.0, "n_step": 1, "learning_rate": 3e-3, "updates": 1}
    assert score(jaxrl.DQN(**SMALL, **settings, memory=memory, rollout_length=1), env, 32_000) > 0.8


def test_memory_ddpg_learns_to_keep_a_sign_among_distractors():
    """With a frozen writer, every seed scores about 0."""
    assert probes.distracted_returns(range(100, 103), memory_size=2, sequence_length=12).max() > 0.9


class Cue(gymnasium.Env):
    """Shows one of two cues, then nothing. The third action earns 1 if it is the cue. Action 2 is never allowed."""

    observation_space = Dict(cue=Discrete(3, start=1), action_mask=Box(0, 1, (3,), np.int8), time=Discrete(4))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return self.observe(), {}

    def step(self, action):
        assert action != 2
        self.time += 1
        return self.observe(), float(self.time == 3 and action == self.cue), self.time == 3, False, {}

    def observe(self):
        return {"cue": 3 if self.time else 1 + self.cue, "action_mask": [1, 1, 0], "time": self.time}


ALL_AT_ONCE = {"memory": "lstm", "feed_action": True, "feed_reward": True, "learning_rate": 3e-3}


@pytest.mark.parametrize(
    "agent",
    [
        # Without an entropy bonus, the noise in normalised advantages can undo a solved task.
        jaxrl.PPO(**ALL_AT_ONCE, hidden=(32,), memory_size=8, rollout_length=16, entropy_coef=0.1, critic_only="time"),
        jaxrl.DQN(**ALL_AT_ONCE, **SMALL, sequence_length=3, n_step=2, sampler=replay.Prioritized()),
    ],
    ids=["ppo", "dqn"],
)
def test_memory_combines_with_masks_reset_steps_and_a_resume_on_python_environments(agent, tmp_path):
    for callbacks in ([stop_at(2000)], []):
        env = from_gymnasium(SyncVectorEnv([Cue] * 8))
        result = jaxrl.train(agent, env, steps=6000, out=tmp_path, callbacks=callbacks, progress=False)
    assert jaxrl.evaluate(result.policy, from_gymnasium(Cue, num_envs=8)).mean_return == 1

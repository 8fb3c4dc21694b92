"""An off-policy agent's environments play the next rollout during each update."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import agents
from jaxrl.core.record import Record
from jaxrl.envs import from_gymnasium
from jaxrl.interfaces.protocols import Decision
from jaxrl.training.drivers import host

STEPS = 6


class Age(Record):
    """Its action is the number of updates that it has had."""

    updates: jnp.ndarray

    def init_memory(self, key, num_envs):
        return None

    def act(self, key, memory, obs, *, first=None, last_reward=None):
        return Decision(action=jnp.full(len(obs), self.updates), memory=memory)


class CountingLearner(agents.Learner):
    updates: jnp.ndarray


class Counting(agents.OffPolicyAgent):
    warmup_steps: int = 0
    buffer_size: int = 64
    batch_size: int = 2

    def init_learner(self, key, spec):
        return CountingLearner(spec=spec, normalizers=self.make_normalizers(spec), updates=jnp.int32(0))

    def policy(self, learner, *, explore):
        return Age(updates=learner.updates)

    def update(self, key, learner, batch, *, progress=0.0):
        return learner.replace(updates=learner.updates + 1), agents.UpdateOutput(metrics={"loss": batch.rewards.mean()})


class Diary(gymnasium.Env):
    observation_space, action_space, wind = Box(0, 1, (1,)), Discrete(100), 0.0

    def __init__(self, fails_at=None):
        self.events, self.fails_at = [], fails_at

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if len(self.events) == self.fails_at:
            raise OSError("the simulator crashed")
        self.events.append(int(action))
        return np.zeros(1, np.float32), 1.0, False, False, {}


@pytest.mark.parametrize("length", [1, 3, 8], ids=["one step", "jitted", "in NumPy"])
@pytest.mark.parametrize("rows", [1, STEPS])
def test_each_rollout_has_the_weights_from_before_the_last_update_wherever_the_run_pauses(length, rows):
    env, steps = Diary(), STEPS * length
    agent = Counting(rollout_length=length)
    result = jaxrl.train(agent, from_gymnasium([env]), steps=steps, log_every=steps // rows, callbacks=[lambda _: None])
    assert env.events == np.repeat([0, 0, 1, 2, 3, 4], length).tolist()
    assert result.state.learner.updates == STEPS


def test_an_update_starts_before_the_step_that_it_overlaps(monkeypatch):
    env, start = Diary(), host._Host._start_update
    monkeypatch.setattr(host._Host, "_start_update", lambda *given: (start(*given), env.events.append("update")))
    jaxrl.train(Counting(), from_gymnasium([env]), steps=3)
    assert env.events == [0, "update", 0, "update", 1, "update"]


def test_a_curriculum_gets_no_rollout_ahead_of_its_changes():
    env = Diary()
    jaxrl.train(Counting(), from_gymnasium([env]), steps=STEPS, curriculum={"wind": 1.0})
    assert env.events == list(range(STEPS))


def test_a_crash_during_an_update_loses_no_step_before_it(tmp_path):
    with pytest.raises(OSError, match="crashed"):
        jaxrl.train(Counting(), from_gymnasium([Diary(fails_at=4)]), steps=STEPS, out=tmp_path)
    result = jaxrl.train(Counting(), from_gymnasium([Diary()]), steps=STEPS, out=tmp_path, accept_changes=True)
    assert result.new_steps == STEPS - 4
    assert result.state.learner.updates == STEPS

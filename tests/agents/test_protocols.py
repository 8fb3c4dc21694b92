"""Agents that have no base class, and follow the protocols by their members alone."""

import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import agents
from jaxrl.interfaces.random_policy import RandomPolicy

ENV = jaxrl.make("CartPole-v1", num_envs=2)


class Counts(jaxrl.Record):
    spec: jaxrl.Spec = jaxrl.static()
    learned: jnp.ndarray
    stored: jnp.ndarray


class State(jaxrl.Record):
    learner: Counts


class Unfinished(jaxrl.Record):
    rollout_length: int = jaxrl.static(default=5)

    def init(self, key, spec):
        return State(learner=Counts(spec=spec, learned=jnp.int32(0), stored=jnp.int32(0)))

    def policy(self, learner, *, explore):
        return RandomPolicy(spec=learner.spec)


class Minimal(Unfinished):
    def learn(self, key, state, rollout, progress):
        return State(learner=state.learner.replace(learned=state.learner.learned + rollout.rewards.size)), {}


class Warming(Minimal):
    warmup_steps = 20

    def store(self, state, rollout):
        return State(learner=state.learner.replace(stored=state.learner.stored + rollout.rewards.size))


@pytest.mark.parametrize(("agent", "stored", "learned"), [(Minimal(), 0, 50), (Warming(), 20, 30)])
def test_an_agent_gets_what_its_members_ask_for_and_stays_itself(agent, stored, learned):
    result = jaxrl.train(agent, ENV, steps=50)
    assert result.agent is agent
    assert (result.state.learner.stored, result.state.learner.learned) == (stored, learned)


def test_a_refusal_names_the_missing_members():
    class Iterates(Minimal):
        def iterate(self, key, state, tasks, progress): ...

    with pytest.raises(TypeError, match=r"to be an agents\.Agent, it lacks learn\."):
        jaxrl.train(Unfinished(), ENV, steps=50)
    with pytest.raises(TypeError, match="has iterate, so it needs rollouts"):
        jaxrl.train(Iterates(), ENV, steps=50)
    with pytest.raises(TypeError, match="lacks buffer_size, end_episodes, init_learner, sample_batch, update, updates"):
        jaxrl.train_offline(Warming(), [], steps=50)


def test_isinstance_tells_the_abilities():
    protocols = agents.Agent, agents.MetaAgent, agents.HasReplay, agents.TrainsOffline, agents.DataParallel

    def followed(agent):
        return [protocol.__name__ for protocol in protocols if isinstance(agent, protocol)]

    assert followed(Minimal()) == ["Agent"]
    assert followed(jaxrl.PPO()) == ["Agent", "DataParallel"]
    assert followed(jaxrl.SAC()) == ["Agent", "HasReplay", "DataParallel"]
    assert followed(jaxrl.MAML()) == ["MetaAgent", "DataParallel"]
    assert followed(jaxrl.BC()) == ["TrainsOffline", "DataParallel"]

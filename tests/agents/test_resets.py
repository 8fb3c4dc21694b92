"""Starting an off-policy agent's networks afresh during a run."""

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.agents.cases import rollout_of
from tests.helpers import KEY, Probe

ENV = jaxrl.envs.from_jax(Probe(discrete=False), num_envs=8)
AGENT = jaxrl.SAC(hidden=(4,), batch_size=4, buffer_size=1024, rollout_length=4, resets=2)


def test_the_networks_start_afresh_at_even_intervals_and_replay_and_statistics_are_kept():
    rollout = rollout_of(RandomPolicy(spec=ENV.spec), ENV)

    def step(state, progress):
        state, _ = AGENT.learn(KEY, state, rollout, progress)
        learner = state.learner
        counts = (learner.critics.optimizer_state[0].count, learner.normalizers.obs_stats.count)
        return state, (*counts, AGENT.make_buffer().size(state.replay))

    progress = jnp.array([0.0, 0.3, 0.34, 0.5, 0.66, 0.67, 0.9, 1.0])
    updates, observed, stored = jax.jit(lambda: jax.lax.scan(step, AGENT.init(KEY, ENV.spec), progress)[1])()
    assert updates.tolist() == [1, 2, 1, 2, 3, 1, 2, 3]
    assert observed.tolist() == stored.tolist() == list(range(32, 257, 32))


def test_frozen_weights_are_not_reset():
    def learn():
        state = AGENT.init(KEY, ENV.spec)
        learner = state.learner.replace(actor=state.learner.actor.replace(frozen=(0,)))
        return AGENT.learn(KEY, state.replace(learner=learner), rollout_of(RandomPolicy(spec=ENV.spec), ENV), 0.0)

    with pytest.raises(ValueError, match="frozen"):
        jax.eval_shape(learn)

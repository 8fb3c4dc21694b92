"""IQL, TD3+BC and `recorded_share`, on one-step tasks whose answers follow from arithmetic."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.storage import array_names
from tests.helpers import KEY, Probe, close

SETTINGS = {"hidden": (32,), "batch_size": 128, "learning_rate": jaxrl.schedules.Linear(start=1e-2, end=0.0)}
STARTS = np.array([[1.0, 0.0], [-1.0, 0.0]])


def probe(**settings):
    return jaxrl.envs.from_jax(Probe(**settings), num_envs=4)


@pytest.mark.parametrize(("expectile", "beta"), [(0.7, 2.0), (0.5, 0.0)])
def test_iql_learns_an_expectile_and_weighs_actions_by_their_advantage(expectile, beta):
    # Half of the recorded actions earn 1 and the rest 0, so the expectile is its own value.
    data = jaxrl.data.record(None, probe(discrete=True, base=0.5, by_match=0.5), episodes=4000)
    agent = jaxrl.IQL(**SETTINGS, expectile=expectile, beta=beta, tau=0.1)
    learner = jaxrl.train_offline(agent, data, steps=1000, validation=None).state.learner
    close(agent.value(learner, STARTS), [expectile] * 2, 0.03)
    actions = agent.policy(learner, explore=True).act(KEY, None, np.repeat(STARTS[:1], 4000, 0)).action
    close(np.mean(actions == 4), 1 / (1 + np.exp(-beta)), 0.03)


@pytest.mark.parametrize(("q_coef", "lean"), [(1.0, 1.5**0.5 - 1), (0.0, 0.0)])
def test_td3bc_balances_the_relative_gain_in_q_against_the_distance_from_the_data(q_coef, lean):
    # Q = 10 (2 + a), and the recorded a average 0. The loss is flat where 2 a = q_coef / (2 + a).
    data = jaxrl.data.record(None, probe(discrete=False, base=20.0, by_match=10.0), episodes=4000)
    result = jaxrl.train_offline(jaxrl.TD3BC(**SETTINGS, q_coef=q_coef), data, steps=2000, validation=None)
    close((result.policy(STARTS) - 3) / 2, [[lean], [-lean]], 0.04)


def mixed(**settings):
    """Recorded steps earn 1, and fresh ones 0. Those go round the buffer several times."""
    data = jaxrl.data.record(None, probe(discrete=True, base=1.0), episodes=32)
    agent = jaxrl.DQN(**SETTINGS, buffer_size=256, warmup_steps=0, **settings)
    return jaxrl.train(agent, probe(discrete=True), steps=2000, prefill=data)


@pytest.mark.parametrize("share", [0.25, None])
def test_recorded_steps_keep_their_share_of_each_batch(share):
    result = mixed(recorded_share=share)
    assert result.agent.sample_batch(KEY, result.state.agent).rewards.mean() == (share or 0)
    close(result.agent.q_values(result.state.learner, STARTS).mean(), share or 0.0, 0.05)


def test_each_buffer_gets_the_priorities_of_its_own_items():
    state = mixed(recorded_share=0.25, normalize_rewards=False, sampler=jaxrl.replay.Prioritized(alpha=1.0)).state.agent
    fresh, recorded = (array_names.flatten(x)["sampler/masses"] for x in (state.replay, state.recorded))
    close(np.array([np.median(x[(x > 0) & (x < 1)]) for x in jax.device_get((fresh, recorded))]), [0.25, 0.75], 0.1)


def test_recorded_share_is_refused_where_it_cannot_hold():
    agent, env = jaxrl.DQN(recorded_share=0.5, hidden=()), probe(discrete=True)
    data = jaxrl.data.record(None, env, episodes=4)
    with pytest.raises(ValueError, match="pass them to train as prefill"):
        jaxrl.train(agent, env, steps=2000)
    with pytest.raises(ValueError, match="all of a batch is recorded"):
        jaxrl.train_offline(agent, data, steps=1)
    with pytest.raises(ValueError, match="needs both kinds"):
        jaxrl.train(agent.replace(recorded_share=1.0), env, steps=2000, prefill=data)

"""Fitting rewards, and acting on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from scipy import special, stats

import jaxrl
from jaxrl import data, losses, rewards
from jaxrl.envs import from_gymnasium, from_jax
from tests import contract
from tests.data.cases import NESTED, drawn
from tests.helpers import Count, close
from tests.host.python_envs import Counter

pytestmark = pytest.mark.xdist_group("reward-models")
ENV = jaxrl.make("PointMass-v0", max_episode_steps=20)


@pytest.fixture(scope="module")
def played():
    return data.record(None, ENV, episodes=100)


def test_the_preference_loss_is_a_cross_entropy_with_a_penalty():
    first, second, labels = (
        np.array([[1.0, 0.0], [2.0, 900.0]]),
        np.array([[0.5, 1.0], [0.5, 0.0]]),
        np.array([0.25, 0.0]),
    )
    found = losses.preference(first_rewards=first, second_rewards=second, labels=labels, penalty=1e-3)
    chance = special.expit(2.0)
    close(found, [-0.25 * np.log(chance) - 0.75 * np.log(1 - chance) + 5.5e-3 / 4, 899 + 810_001e-3 / 4])
    with pytest.raises(ValueError, match="first_rewards has shape"):
        losses.preference(first_rewards=first, second_rewards=second, labels=labels[:, None])


def test_synthetic_preferences_compare_segments_within_episodes():
    episodes = [
        data.Episode(obs=np.zeros(len(r) + 1), actions=np.zeros(len(r)), rewards=r) for r in ([0, 0, 1], [9], [2, 0])
    ]
    pairs = rewards.synthetic_preferences(episodes, 4000, length=2)
    assert {tuple(segment) for segment in pairs.first.tolist()} == {(0, 1), (1, 2), (4, 5)}
    assert (pairs.labels == (np.sign(pairs.first[:, 0] - pairs.second[:, 0]) + 1) / 2).all()
    noisy = rewards.synthetic_preferences(episodes, 20_000, length=2, temperature=2.0)
    close(noisy.labels[(noisy.first[:, 0] == 4) & (noisy.second[:, 0] == 0)].mean(), special.expit(1.0), 0.02)
    with pytest.raises(ValueError, match="longest episode has 3"):
        rewards.synthetic_preferences(episodes, 1, length=4)
    with pytest.raises(ValueError, match="second must be at least 0 and at most 5"):
        pairs.replace(second=pairs.second + 1)


def test_regression_fits_rewards_in_any_units_and_goes_on_from_where_it_was(played):
    steps = played.flatten()
    steps, model = (
        steps.replace(rewards=1000 * steps.rewards - 5000),
        rewards.RewardModel.init(ENV.spec, hidden=(32, 32)),
    )
    fit = rewards.fit_regression(model, steps[:1500], updates=1000)
    assert np.std(fit.model(steps[1500:]) - steps.rewards[1500:]) < 0.1 * steps.rewards.std()
    again = rewards.fit_regression(fit.model, steps[:1500], updates=1000, learning_rate=0.0)
    close(again.model(steps), fit.model(steps))


def test_a_model_sees_only_its_inputs_of_any_spaces():
    steps = drawn(NESTED).flatten()
    model = rewards.fit_regression(
        rewards.RewardModel.init(NESTED, inputs=("obs", "actions")), steps, updates=300
    ).model
    close(model(steps), steps.rewards, 0.05)
    close(model(steps.replace(next_obs=steps.obs, terminated=~steps.terminated)), model(steps), 0)


def test_preferences_give_a_reward_that_ranks_unseen_steps_as_the_true_one(played):
    pairs = rewards.synthetic_preferences(played[:80], 2000, length=3)
    model = rewards.fit_preferences(rewards.RewardModel.init(ENV.spec, hidden=(32, 32)), pairs, updates=1000).model
    unseen = played[80:].flatten()
    assert stats.pearsonr(model(unseen), unseen.rewards).statistic > 0.95
    assert rewards.epic(model, ENV.task.dense_reward, unseen, gamma=0.99) < 0.15


@pytest.mark.parametrize(
    ("env", "true_return"),
    [
        (from_jax(Count(ends_at=2), num_envs=2), 3),
        (from_gymnasium(lambda: Counter(lambda env, result: (*result[:2], result[3], False, {})), num_envs=2), 2),
        (
            from_gymnasium(
                SyncVectorEnv([lambda: Counter(lambda env, result: (*result[:2], result[3], False, {}))] * 2)
            ),
            2,
        ),
    ],
    ids=["jax", "python", "next-step"],
)
def test_an_agent_learns_from_the_given_reward_while_the_true_return_is_reported(env, true_return):
    def digits(steps):
        return 1000 * steps.terminated + 100 * steps.obs[:, 0] + 10 * steps.next_obs[:, 0] + steps.actions

    lanes, history = contract.record(rewards.with_reward(env, digits), 12)
    assert {float(step.rewards - step.actions) for lane in lanes for step in lane} == {10, 1120}
    assert history["episode_return"][-1] == true_return


def test_the_greedy_policy_takes_the_best_of_its_candidates():
    def stop(steps):
        return -jnp.abs(steps.next_obs[:, 1])

    policy = rewards.GreedyPolicy(reward=stop, dynamics=ENV.task.dynamics, spec=ENV.spec, candidates=512)
    obs = np.array([[0, 0.05, 0], [0, -3.0, 0]])
    close(jax.jit(policy.act)(jax.random.key(0), None, obs).action, [[-0.5], [1.0]], 0.02)
    assert abs(data.record(policy, ENV.replace(max_episode_steps=50), episodes=2)[0].obs[-1, 1]) < 0.01

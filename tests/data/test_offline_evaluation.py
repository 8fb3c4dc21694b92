"""`evaluate_offline`, against values that a linear solve or arithmetic gives."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import data, evaluate_offline
from jaxrl.evaluation import fitted_q
from jaxrl.evaluation.offline import OfflineEvaluator
from tests.cli.test_commands import jaxrl as command

STEPS = 1200
STATES = np.arange(4)
TABULAR = jaxrl.Spec(observation_space=Discrete(4), action_space=Discrete(2))
# [state, action, successor] Action 0 tends to go back to the start, and action 1 round the ring.
MOVES = np.stack([0.8 * np.eye(4)[[0, 0, 0, 0]] + 0.05, 0.8 * np.eye(4)[[1, 2, 3, 0]] + 0.05], axis=1)
REWARDS = np.array([[0.0, -1.0], [0.5, 1.0], [0.0, 6.0], [1.0, 3.0]])


def ring(*, ends=(), unit=1.0, offset=0.0, choose=lambda rng, state: rng.integers(2), episodes=600, seed=0):
    rng, logged = np.random.default_rng(seed), []
    for _ in range(episodes):
        obs, actions = [0], []
        while len(actions) < 10 and obs[-1] not in ends:
            actions.append(choose(rng, obs[-1]))
            obs.append(np.searchsorted(MOVES[obs[-1], actions[-1]].cumsum(), rng.random()))
        rewards = unit * REWARDS[obs[:-1], actions] + offset
        logged.append(data.Episode(obs=obs, actions=actions, rewards=rewards, terminated=obs[-1] in ends))
    return data.Dataset(logged, spec=TABULAR)


def solved(probabilities, *, gamma, ends=(), unit=1.0, offset=0.0):
    moves = np.einsum("a,sat->st", probabilities, MOVES) * ~np.isin(STATES, ends)
    return np.linalg.solve(np.eye(4) - gamma * moves, unit * REWARDS @ probabilities + offset)[0]


def days(*, clock, terminated=False):
    """Five steps, each of which pays a thousandth of the watts; and an hour that counts up, down or round."""
    rng, spec = np.random.default_rng(0), jaxrl.Spec(observation_space=Box(-9, 9, (1,)), action_space=Box(0, 9e3, (1,)))
    obs, watts = np.float32(clock)[:, None], rng.uniform(1000, 3000, (100, 5, 1))
    return data.Dataset(
        [data.Episode(obs=obs, actions=each, rewards=each[:, 0] / 1000, terminated=terminated) for each in watts],
        spec=spec,
    )


@pytest.mark.parametrize(
    ("gamma", "task"), [(0.99, {}), (0.99, {"unit": 1e6, "offset": -1e9}), (0.9, {"unit": 1e-6}), (1.0, {"ends": (3,)})]
)
def test_the_values_are_those_of_a_linear_solve(gamma, task):
    worst, behaviour, best = (solved(np.array([1 - p, p]), gamma=gamma, **task) for p in (0.0, 0.5, 1.0))
    found = evaluate_offline(lambda obs: 1, ring(**task), gamma=gamma, steps=STEPS)
    assert found.value == pytest.approx(best, abs=0.05 * abs(best - worst))
    assert found.behavior_value == pytest.approx(behaviour, abs=0.05 * abs(best - worst))
    assert found.interval[0] < best < found.interval[1]
    assert (found.unsupported, found.declined) == (0, None)


def test_the_interval_is_as_wide_as_the_error_of_a_mean_over_episodes():
    """Both steps of an episode pay the same, so an interval over steps would be too narrow."""
    pay = np.random.default_rng(0).normal(size=200)
    episodes = [data.Episode(obs=[0, 1, 2], actions=[0, 0], rewards=[x, x], terminated=True) for x in pay]
    found = evaluate_offline(lambda obs: 0, data.Dataset(episodes, spec=TABULAR), gamma=1.0, steps=STEPS)
    margin = 1.972 * np.std(2 * pay, ddof=1) / math.sqrt(200)
    assert found.interval == pytest.approx((2 * pay.mean() - margin, 2 * pay.mean() + margin), abs=0.01)


@pytest.mark.parametrize(
    ("clock", "steps_counted"), [([0, 1, 2, 3, 4, 5], 5), ([5, 4, 3, 2, 1, 0], 5), ([0, 1, 2, 3, 4, 0], math.inf)]
)
def test_the_sum_goes_on_past_a_time_limit_unless_a_clock_runs_out(clock, steps_counted):
    episodes = days(clock=clock)
    found = evaluate_offline(lambda obs: [2500.0], episodes, gamma=0.9, steps=STEPS)
    weight = (1 - 0.9**steps_counted) / (1 - 0.9)
    assert found.value == pytest.approx(2.5 * weight, rel=0.02)
    assert found.behavior_value == pytest.approx(episodes.flatten().rewards.mean() * weight, rel=0.01)


def test_a_clock_is_found_though_a_terminated_episode_repeats_its_last_observation():
    episodes = data.concatenate([days(clock=range(6))[:50], days(clock=[0, 1, 2, 3, 4, 4], terminated=True)[50:]])
    found = evaluate_offline(lambda obs: [2500.0], episodes, gamma=0.9, steps=STEPS)
    assert found.value == pytest.approx(2.5 * (1 - 0.9**5) / (1 - 0.9), rel=0.02)


@pytest.mark.parametrize(
    ("policy", "episodes"),
    [
        (lambda obs: [6000.0], lambda: days(clock=range(6))),
        (lambda obs: [6000.0 if obs[0] == 4 else 2000.0], lambda: days(clock=range(6), terminated=True)),
        (lambda obs: 1, lambda: ring(choose=lambda rng, state: 0 if state == 2 else rng.integers(2), episodes=50)),
    ],
)
def test_a_policy_that_leaves_the_data_gets_no_value(policy, episodes):
    with pytest.warns(UserWarning, match="left the data"):
        found = evaluate_offline(policy, episodes(), gamma=0.9, steps=STEPS)
    assert np.isnan([found.value, *found.interval]).all()
    assert math.isfinite(found.behavior_value)
    assert "no value" in repr(found)


def test_an_estimate_that_says_nothing_is_declined():
    episodes = [data.Episode(obs=[0, 1], actions=[0], rewards=[pay], terminated=True) for pay in (0.0, 1.0)]
    with pytest.warns(UserWarning, match="far wider"):
        assert math.isnan(evaluate_offline(lambda obs: 0, data.Dataset(episodes, spec=TABULAR), steps=300).value)


def test_a_fit_beyond_what_the_rewards_allow_is_declined_and_not_clipped(monkeypatch):
    def diverged(key, bellman, queries, steps):
        return fitted_q.Solution(values=np.full(len(queries), 3.0), influence=np.zeros(len(bellman.rewards)))

    monkeypatch.setattr(fitted_q, "solve", diverged)
    episodes = [data.Episode(obs=[0, 1], actions=[0], rewards=[pay], terminated=True) for pay in (0.0, 1.0) * 5]
    with pytest.warns(UserWarning, match="rewards allow"):
        assert math.isnan(evaluate_offline(lambda obs: 0, data.Dataset(episodes, spec=TABULAR), gamma=0.5).value)


def test_unsupported_is_the_discounted_share_from_the_first_step_outside_on():
    with pytest.warns(UserWarning, match="left the data"):
        found = evaluate_offline(lambda obs: [6000.0 if obs[0] == 2 else 2000.0], days(clock=range(6)), gamma=0.5)
    assert found.unsupported == pytest.approx((4 + 2 + 1) / (16 + 8 + 4 + 2 + 1))


def test_an_action_that_is_missing_where_the_policy_never_goes_does_no_harm():
    episodes = [
        data.Episode(obs=[0, 1 + a, 3], actions=[a, 0], rewards=[0.0, 5.0 + a], terminated=True) for a in (0, 1) * 20
    ]
    found = evaluate_offline(lambda obs: int(obs == 2), data.Dataset(episodes, spec=TABULAR), gamma=0.5, steps=STEPS)
    assert (found.value, found.unsupported) == (pytest.approx(2.5, abs=0.01), 0)


def test_drifting_out_of_the_data_by_logged_actions_is_noticed():
    """Each action was logged at each level, but the second level never stayed far from the first."""
    rng, episodes = np.random.default_rng(0), []
    for start in rng.uniform(-30, 30, 300):
        moves = rng.permuted(np.tile([0, 1], (10, 1)), axis=1).ravel()
        obs = np.stack([np.full(21, start), start + np.append(0, np.cumsum(2 * moves - 1))], axis=1)
        episodes.append(data.Episode(obs=obs, actions=moves, rewards=np.zeros(20)))
    spec = jaxrl.Spec(observation_space=Box(-99, 99, (2,)), action_space=Discrete(2))
    with pytest.warns(UserWarning, match="left the data"):
        evaluate_offline(lambda obs: 1, data.Dataset(episodes, spec=spec), gamma=0.95, steps=300)


def test_what_cannot_be_valued_is_refused_by_name():
    episodes = ring(episodes=3)
    images = [data.Episode(obs=np.zeros((2, 8, 8, 3), np.uint8), actions=[0], rewards=[0.0])] * 2
    camera = jaxrl.Spec(observation_space=Box(0, 255, (8, 8, 3), np.uint8), action_space=Discrete(2))
    for logged, options, message in [
        (episodes[:1], {}, "two episodes"),
        (data.Dataset([dataclasses.replace(e, rewards=None) for e in episodes], spec=TABULAR), {}, "needs rewards"),
        (data.Dataset(images, spec=camera), {}, "images"),
        (episodes, {"gamma": 1.0}, "gamma below 1"),
        (episodes, {"gamma": 1.5}, "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate_offline(lambda obs: 0, logged, **options)
    with pytest.raises(TypeError, match="policy must be"):
        evaluate_offline(jaxrl.BC(), episodes)
    with pytest.raises(ValueError, match="action"):
        evaluate_offline(lambda obs: [math.nan], days(clock=range(6)))


def test_a_policy_with_memory_or_other_actions_is_refused():
    def policy_of(agent):
        return agent.policy(agent.init_learner(jax.random.key(0), TABULAR), explore=False)

    with pytest.raises(ValueError, match="memory"):
        evaluate_offline(policy_of(jaxrl.DQN(hidden=(4,), memory="gru", memory_size=4)), ring(episodes=3))
    with pytest.raises(ValueError, match="the policy acts in Discrete"):
        evaluate_offline(policy_of(jaxrl.BC(hidden=(4,))), days(clock=range(6)))


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setitem(OfflineEvaluator.__init__.__kwdefaults__, "steps", 300)


def bandit(*, arms=(0, 0, 0, 1)):
    """The action that is logged least often pays most."""
    episodes = [data.Episode(obs=[0, 1], actions=[arm], rewards=[1.0 + 4 * arm], terminated=True) for arm in arms * 10]
    return data.Dataset(episodes, spec=TABULAR)


def test_training_keeps_the_policy_with_the_best_estimate_also_over_a_resume(tmp_path, few_steps):
    """Cloning starts from the better action, and then learns the usual one."""
    agent, options = jaxrl.BC(hidden=(4,), learning_rate=0.01), {"validation": None, "progress": False}
    start = jaxrl.train_offline(agent, bandit(arms=(1,)), steps=100, **options)
    options |= {"init": start.policy, "out": tmp_path / "run", "eval_every": 400, "log_every": 200}
    jaxrl.train_offline(agent, bandit(), steps=1, **options)
    with pytest.warns(UserWarning, match="extending"):
        result = jaxrl.train_offline(agent, bandit(), steps=400, **options)
    np.testing.assert_allclose(result.history["eval_value"], [5, np.nan, 1], atol=0.01)
    np.testing.assert_allclose(result.history["eval_behavior_value"], [2, np.nan, 2])
    assert (result.policy(0), result.best_policy(0), jaxrl.load_policy(tmp_path / "run", best=True)(0)) == (0, 1, 1)


def test_a_policy_without_an_estimate_is_never_the_best():
    agent, options = jaxrl.BC(hidden=(4,), learning_rate=0.01), {"validation": None, "progress": False}
    start = jaxrl.train_offline(agent, bandit(arms=(1,)), steps=100, **options)
    with pytest.warns(UserWarning, match="no best one"):
        result = jaxrl.train_offline(agent, bandit(arms=(0,)), steps=1, eval_every=1, init=start.policy, **options)
    assert (result.best_policy, result.history["eval_unsupported"].tolist()) == (None, [1.0])


def test_the_command_prints_its_estimates(tmp_path, capsys, few_steps):
    data.save(tmp_path / "log.npz", bandit())
    flags = "--steps 200 --eval-every 200 --hidden 4 --learning-rate 0.01 --validation none"
    _, out, _ = command(capsys, f"train-offline bc {tmp_path / 'log.npz'} {flags}")
    assert "step 200: estimated value 1 (1 to 1); the logged behaviour has 2; 0% unsupported" in out


def test_training_refuses_at_once_what_it_could_not_evaluate(tmp_path):
    options = {"steps": 1, "eval_every": 1, "out": tmp_path / "run"}
    with pytest.raises(ValueError, match="policy with memory"):
        jaxrl.train_offline(jaxrl.DQN(memory="gru"), bandit(), **options)
    assert not options["out"].exists()

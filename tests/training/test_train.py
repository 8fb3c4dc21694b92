"""`train`."""

import pickle

import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.envs import from_jax
from tests.helpers import Count, close, differ

AGENT = jaxrl.DQN(hidden=(8,), batch_size=4, buffer_size=256, warmup_steps=12, rollout_length=4)
pytestmark = pytest.mark.xdist_group("train")


def train(agent=AGENT, task=None, steps=200, **options):
    return jaxrl.train(agent, from_jax(task or Count(ends_at=5)), steps=steps, progress=False, **options)


def test_steps_round_up_and_the_history_has_a_row_per_interval():
    result = train(steps=198, log_every=50)
    assert result.steps == result.state.steps == 200
    assert result.history["step"].tolist() == [52, 100, 152, 200]
    assert {len(column) for column in result.history.values()} == {4}
    close(result.history["episode_return"], [15.0] * 4)
    assert result.history["episodes"].tolist()[1:] == [10, 10, 10]


def test_only_the_seed_changes_what_is_learned():
    plain = train()
    watched = train(log_every=7, eval_every=30, callbacks=[lambda report: None])
    assert not differ(plain.state.learner, watched.state.learner)
    assert differ(plain.state.learner, train(seed=1).state.learner)


def test_evaluation_happens_at_its_interval_and_at_the_end_on_its_own_environment():
    history = train(log_every=40, eval_every=80, eval_env=from_jax(Count(ends_at=3))).history
    close(history["eval_return"], [np.nan, 6, np.nan, 6, 6])


def test_a_callback_can_keep_its_reports_and_stop_the_run():
    reports = []

    def stop_at_100(report):
        if report.step >= 100:
            raise jaxrl.StopTraining

    result = train(log_every=20, callbacks=[stop_at_100, reports.append])
    assert [report.step for report in reports] == [20, 40, 60, 80, 100] == result.history["step"].tolist()
    assert differ(reports[0].policy, result.policy)
    assert not differ(reports[-1].policy, result.policy)


@pytest.mark.parametrize("step", [5, 70, 200], ids=["in the warm-up", "midway", "last"])
def test_a_nan_reward_is_an_error_that_names_it_and_the_step(step):
    with pytest.raises(jaxrl.TrainingError, match=f"reward became NaN or infinite at step {step};") as caught:
        train(task=Count(bad_reward_at=step))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.quantity, error.step) == ("reward", step)


def test_a_diverging_loss_is_an_error():
    with pytest.raises(jaxrl.TrainingError, match=r"loss became NaN .* lower learning_rate"):
        train(AGENT.replace(learning_rate=1e30))


def test_weights_that_the_last_update_ruins_are_an_error():
    agent = jaxrl.PPO(hidden=(), rollout_length=4, epochs=1, minibatches=1, critic_rate_factor=1.0)
    with pytest.raises(jaxrl.TrainingError, match="a policy weight became NaN or infinite at step 4;"):
        train(agent.replace(optimizer=lambda rate: optax.scale(np.inf)), steps=4)


def test_a_run_that_is_all_warm_up_warns():
    with pytest.warns(UserWarning, match="nothing is learned"):
        assert train(steps=12).steps == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": jaxrl.PPO}, r"an instance, such as jaxrl.PPO\(\)"),
        ({"env": "CartPole-v1"}, r"jaxrl.make\('CartPole-v1'\)"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"seed": 2**32}, "seed must be below"),
        ({"callbacks": print}, "a list of functions"),
        ({"eval_env": jaxrl.make("Acrobot-v1")}, "eval_env's observation_space"),
        ({"agent": AGENT.replace(buffer_size=4)}, "buffer_size is 4, .* at least 8"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.train(**{"agent": AGENT, "env": jaxrl.make("CartPole-v1"), "steps": 100} | change)


def test_the_history_is_the_same_whether_or_not_the_run_pauses_at_each_row():
    agent, env = jaxrl.DQN(hidden=(), warmup_steps=10, batch_size=4), jaxrl.make("CartPole-v1", num_envs=3)
    options = {"steps": 1000, "log_every": 7, "eval_every": 400, "eval_episodes": 1}
    unwatched = jaxrl.train(agent, env, **options).history
    watched = jaxrl.train(agent, env, **options, callbacks=[lambda report: None]).history
    assert unwatched["step"][:4].tolist() == [15, 21, 30, 36]
    np.testing.assert_equal(unwatched, watched)


def test_a_folder_gets_the_rows_within_a_chunk_up_to_a_divergence(tmp_path):
    with pytest.raises(jaxrl.TrainingError):
        train(task=Count(bad_reward_at=150), log_every=20, out=tmp_path)
    assert np.loadtxt(tmp_path / "metrics.csv", delimiter=",", skiprows=1)[:, 0].tolist() == list(range(20, 150, 20))

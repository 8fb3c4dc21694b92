"""Sweeps."""

import shutil

import jax
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.analysis import stats
from jaxrl.envs import from_gymnasium
from jaxrl.storage import files
from tests.agents.cases import CASES, over
from tests.helpers import assert_identical, close, compilations, contents
from tests.host.python_envs import Match

AGENT = jaxrl.DQN(hidden=(4,), warmup_steps=10, buffer_size=50, batch_size=4, normalize_observations=True)
ENV = jaxrl.make("CartPole-v1")
shared = pytest.mark.xdist_group("saving")


def sweep(out=None, **options):
    options = {"steps": 100, "seeds": [3, 7], "grid": {"learning_rate": [1e-2, 1e30]}, "log_every": 20} | options
    return jaxrl.sweep(AGENT, ENV, out=out, **options)


@over({name: CASES[name] for name in ("dqn", "ddpg", "td3", "sac", "ppo")})
def test_seeds_and_rates_are_one_program_and_a_diverging_member_is_flagged(case):
    with compilations() as seen:
        grid = {"learning_rate": [0.0, 1e-2, 1e30]}
        result = jaxrl.sweep(case.agent, case.env(by_match=1.0), steps=3072, seeds=2, grid=grid, eval_episodes=100)
    assert sum("_advance" in name for name in seen) == 1
    assert result.axes == {"learning_rate": (0.0, 1e-2, 1e30), "seed": (0, 1)}
    assert result.diverged.tolist() == [[False, False], [False, False], [True, True]]
    assert (result.returns[1] > 0.9).all()
    assert np.isnan(result.returns[2]).all()
    assert np.isnan(result.history["episode_return"][2, :, -1]).all()
    assert abs(result.history["episode_return"][0].mean()) < 0.5 or case.discrete
    with pytest.raises(jaxrl.TrainingError):
        result.policy(learning_rate=1e30, seed=0)


@shared
def test_a_member_is_the_run_that_train_gives_and_has_a_folder_like_it(tmp_path):
    result = sweep(tmp_path)
    alone = jaxrl.train(AGENT.replace(learning_rate=1e-2), ENV, steps=100, seed=7, log_every=20, eval_every=100)
    member, loaded = result.member(learning_rate=1e-2, seed=7), jaxrl.load(tmp_path)
    jax.tree.map(lambda a, b: close(a, b, 1e-3), (member.policy, member.history), (alone.policy, alone.history))
    assert_identical(jaxrl.load(tmp_path / "learning_rate=0.01,seed=7").policy, member.policy)
    assert_identical(
        *((r.returns, r.diverged, r.history, r.policy(learning_rate=1e-2, seed=3)) for r in (loaded, result))
    )
    assert repr(loaded) == repr(result)
    assert repr(result).splitlines()[2].split() == ["1e+30", "nan", "nan", "to", "nan", "2", "2"]
    assert f"<td>{result.returns[0].mean():.4g}</td>" in result._repr_html_()
    with pytest.raises(ValueError, match=r"choose seed= among \[3, 7\]"):
        result.policy(learning_rate=1e-2)


@shared
def test_a_sweep_resumes_from_checkpoints_at_different_steps(tmp_path):
    options = {"grid": {"learning_rate": [1e-2, 1e-3]}, "checkpoint_every": 30}
    whole = sweep(tmp_path, **options)
    tables = {path: path.read_text() for path in tmp_path.glob("*/metrics.csv")}
    shutil.rmtree(tmp_path / "learning_rate=0.01,seed=7" / "checkpoints" / "100")
    shutil.rmtree(tmp_path / "learning_rate=0.001,seed=3")
    resumed = sweep(tmp_path, **options)
    assert_identical(*([member.policy for member in result._members] for result in (resumed, whole)))
    assert {path: path.read_text() for path in tables} == tables

    before = contents(tmp_path)
    assert_identical(sweep(tmp_path, **options).history, whole.history)
    with pytest.raises(ValueError, match=r"seed is \[3, 7\] there, but \[0\] here"):
        sweep(tmp_path, **options, seeds=1)
    assert contents(tmp_path) == before


def test_static_settings_and_python_environments_take_turns(tmp_path):
    agent, grid = (
        jaxrl.PPO(hidden=(), epochs=1, minibatches=1),
        {"rollout_length": [4, 8], "learning_rate": [0.1, 1e38]},
    )
    for _ in range(2):
        result = jaxrl.sweep(agent, from_gymnasium(Match), steps=32, seeds=1, grid=grid, out=tmp_path)
        assert result.diverged[..., 0].tolist() == [[False, True]] * 2
        np.testing.assert_array_equal(result.history["step"][1, 0, 0], [8, 16, 24, 32, *[np.nan] * 4])


@shared
def test_a_grid_may_mix_structures():
    result = sweep(grid={"huber_delta": [None, 1e-3]})
    assert (result.history["loss"][0, :, 0] > 50 * result.history["loss"][1, :, 0]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"learning_rat": [1]}}, "did you mean 'learning_rate'"),
        ({"grid": {"gamma": 0.9}}, "must be a list"),
        ({"grid": {"gamma": [0.9, 2]}}, "gamma must be"),
        ({"grid": {"gamma": []}}, "one or more values"),
        ({"seeds": [1, 1]}, "told apart"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 2000, "grid": {"buffer_size": [20_000_000]}}, r"a sweep of 2000 such runs at once takes [\d,.]+ GB"),
    ],
)
def test_bad_sweeps_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**options)


@pytest.mark.parametrize("seeds", [2, 5, 8, 31])
def test_the_interquartile_mean_and_its_interval_are_scipys(seeds):
    scores = np.random.default_rng(seeds).normal(size=(2, seeds))

    def trimmed(x, axis):
        return scipy.stats.trim_mean(x, 0.25, axis=axis)

    reference = scipy.stats.bootstrap((scores,), trimmed, axis=-1, method="percentile", rng=0).confidence_interval
    close(stats.interquartile_mean(scores), trimmed(scores, -1))
    close(np.array(stats.interval(scores)), np.array(reference), 0.1)


def test_a_diverged_seed_ranks_lowest_and_one_seed_has_no_interval():
    close(stats.interquartile_mean(np.array([[np.nan, 1, 2, 9], [np.nan, np.nan, 2, 9]])), np.array([1.5, np.nan]))
    assert np.isnan(stats.interval(np.ones((3, 1)))).all()


@shared
def test_a_saved_sweep_takes_more_seeds_and_its_lock_covers_its_members(tmp_path):
    first = sweep(tmp_path, seeds=[3, 7], grid={"learning_rate": [1e-2]})
    more = sweep(tmp_path, seeds=[3, 7, 8, 9], grid={"learning_rate": [1e-2]})
    assert_identical(more.policy(seed=7), first.policy(seed=7))
    assert jaxrl.load(tmp_path).returns.shape == (1, 4)
    assert list(tmp_path.glob("*/.lock")) == []
    member = first.member(seed=7)
    with files.locked(tmp_path, "sweep"), pytest.raises(ValueError, match="in use by another sweep"):
        jaxrl.train(member.agent, ENV, steps=100, seed=7, out=member.folder)

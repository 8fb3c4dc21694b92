"""Sweeps."""

import collections
import shutil

import gymnasium
import jax
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl import cli
from jaxrl.agents.common import registry
from jaxrl.envs import from_gymnasium
from jaxrl.evaluation import stats
from jaxrl.plots import grouping
from jaxrl.storage import files, sweep_folder
from jaxrl.training import opening
from jaxrl.training.experiments import sweeps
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
        ({"grid": [{"gamma": 0.9}]}, "a list goes in points="),
        ({"grid": {"gravity": [1.0]}}, "written task.gravity"),
        ({"grid": {"task.gravty": [1.0]}}, "did you mean 'gravity'"),
        ({"points": {"gamma": 0.9}}, "points must be like"),
        ({"points": [{"learning_rate": 0.1}]}, "in both grid and points"),
        ({"points": [{"gamma": 0.9, "n_step": 2}, {"n_step": 2, "gamma": 0.9}]}, "told apart"),
        ({"loggers": [print]}, "loggers of its own"),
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


@shared
def test_points_and_task_settings_are_swept_saved_and_extended(tmp_path):
    points = [{"learning_rate": 1e-2, "gamma": 0.5}, {"task.gravity": 1.0}]
    options = {"seeds": [3, 7], "grid": {"task.force": [10.0, 0.0]}}
    sweep(tmp_path, points=points[:1], **options)
    result = sweep(tmp_path, points=points, **options)
    assert result.returns.shape == (2, 2, 2)
    for found in (result, jaxrl.load(tmp_path), jaxrl.load(tmp_path, env=ENV)):
        first, second = (
            found.member(point=0, force=10.0, seed=3),
            found.member(point=points[1], force=0, seed=7),
        )
        assert (first.agent.gamma, first.env.task.gravity, first.env.task.force) == (0.5, ENV.task.gravity, 10)
        assert (second.agent.gamma, second.env.task.gravity, second.env.task.force) == (AGENT.gamma, 1, 0)
        assert second.folder.name == "point-1,task.force=0.0,seed=7"
        assert repr(found) == repr(result)
    # With no force, the pole takes longer to fall where gravity is weak, whatever the policy does.
    assert result.returns[1, 1].min() > 1.5 * result.returns[0, 1].max()
    assert repr(result).splitlines()[1].startswith("learning_rate=0.01, gamma=0.5  10.0")
    with pytest.raises(ValueError, match="other axes: point"):
        sweep(tmp_path, points=points[::-1], **options)


def test_a_function_makes_the_environment_for_each_of_its_settings(tmp_path):
    def make(pay):
        return from_gymnasium(lambda: gymnasium.wrappers.TransformReward(Match(), lambda _: pay), max_episode_steps=1)

    agent, options = jaxrl.PPO(hidden=(), epochs=1, minibatches=1, rollout_length=4), {"steps": 4, "seeds": 1}
    result = jaxrl.sweep(agent, make, grid={"task.pay": [2.0, 5.0]}, out=tmp_path, **options)
    assert result.returns.tolist() == jaxrl.load(tmp_path, env=make).returns.tolist() == [[2], [5]]
    for env, message in ((make(1.0), "straight from jaxrl.make"), (ENV.replace(task=HEAVY), "was changed after")):
        with pytest.raises(ValueError, match=message):
            jaxrl.sweep(agent, env, grid={"task.gravity": [1.0]}, **options)


HEAVY = ENV.task.replace(force=99.0)


@shared
def test_each_member_logs_all_of_its_own_rows_though_the_first_has_no_logger():
    rows = collections.defaultdict(list)

    class Keeping:
        def __init__(self, name):
            self.rows = rows[name]

        def open(self, settings, step):
            self.rows.append(settings["seed"])

        def log(self, step, metrics):
            self.rows.append(metrics["loss"])

        def close(self):
            self.rows.append("closed")

    result = sweep(grid={"gamma": [0.5, 0.9]}, loggers=lambda name: [] if "seed=3" in name else [Keeping(name)])
    assert rows == {
        f"gamma={gamma},seed=7": [7, *result.member(gamma=gamma, seed=7).history["loss"], "closed"]
        for gamma in (0.5, 0.9)
    }


class Moody(jaxrl.PPO):
    mood: str = jaxrl.agents.setting("calm", static=True)
    lags: tuple[int, ...] = jaxrl.agents.setting((1,), static=True)


def test_an_outside_agents_settings_are_read_as_it_declares_them(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))
    jaxrl.agents.register(Moody, name="my-moody")
    monkeypatch.setattr(sweeps, "_finish", lambda group, *_: [opening.open_run(run).__enter__() for run in group])
    points = "--point mood=none lags=2 --point mood=a-b"
    cli.main(f"sweep my-moody CartPole-v1 --seeds 1 {points} --grid hidden=4 --out {tmp_path}".split())
    loaded = jaxrl.load(tmp_path)
    assert loaded.axes["point"] == ({"mood": "none", "lags": (2,)}, {"mood": "a-b"})
    assert loaded.axes["hidden"] == ((4,),)
    assert grouping.labels_of(loaded._curves()) == ["my-moody, mood=none, lags=[2]", "my-moody, mood=a-b, lags=[1]"]
    assert sweep_folder.read_setting(jaxrl.DADS, "skill_features", "1") == (1,)
    assert sweep_folder.read_setting(jaxrl.DADS, "task.map", "'a-b'") == "a-b"

"""Loggers, plots, videos and summaries."""

import functools
import io
import math
import shutil
import sys
from dataclasses import replace
from xml.etree import ElementTree

import av
import gymnasium
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl.interfaces.random_policy import RandomPolicy
from jaxrl.plots import curves
from jaxrl.storage.history import RunHistory
from jaxrl.training import TensorBoard
from tests.helpers import Count, close, stop_at
from tests.host.python_envs import Counter
from tests.saving.small_run import AGENT, ENV, config_of, shared, train


@shared
def test_tensorboards_reader_sees_each_row_once_across_a_resume(tmp_path):
    train(tmp_path / "run", loggers=[TensorBoard(tmp_path / "tb")], checkpoint_every=50, callbacks=[stop_at(80)])
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "80")
    history = train(tmp_path / "run", loggers=[TensorBoard(tmp_path / "tb")], eval_every=100).history
    events = EventAccumulator(str(tmp_path / "tb")).Reload()
    close([(event.step, event.value) for event in events.Scalars("loss")], np.c_[history["step"], history["loss"]])
    assert [event.step for event in events.Scalars("eval_return")] == [100]


@shared
def test_a_logger_is_opened_given_each_row_and_closed_after_an_error():
    calls = []

    class Mine:
        def open(self, settings, step):
            calls.append((settings["algorithm"], step))

        def log(self, step, metrics):
            calls.append((step, all(map(math.isfinite, metrics.values()))))

        def close(self):
            calls.append("close")

    with pytest.raises(KeyError):
        train(None, loggers=[Mine()], eval_every=100, callbacks=[stop_at(40, KeyError)])
    assert calls == [("dqn", 0), (20, True), (40, True), "close"]
    with pytest.raises(TypeError, match="open, log and close"):
        train(None, loggers=[print])


def test_a_history_of_any_length_is_bounded_and_keeps_its_totals():
    history, rng = RunHistory(), np.random.default_rng(0)
    episodes, returns, losses = rng.integers(3, size=8192), rng.normal(size=8192), rng.normal(size=8192)
    for step, values in enumerate(zip(episodes, returns, returns, losses, strict=True), 1):
        names = ("episodes", "episode_return", "episode_length", "loss")
        history.add({name: np.array([value]) for name, value in zip(names, values, strict=True)})
        history.close_row(step, eval_return=step if step % 1001 == 0 else math.nan)
    columns = history.columns()
    assert columns["step"].tolist() == list(range(4, 8193, 4))
    close(columns["loss"], losses.reshape(-1, 4).mean(1))
    close(np.nan_to_num(columns["episode_return"]) * columns["episodes"], (returns * episodes).reshape(-1, 4).sum(1))
    assert columns["eval_return"][~np.isnan(columns["eval_return"])].tolist() == list(range(1001, 8192, 1001))


def test_seeds_make_one_line_in_a_band_and_settings_make_the_labels():
    def curve(gamma, seed, steps):
        return curves.Curve(
            config=config_of(jaxrl.PPO(gamma=gamma), ENV, seed),
            history={"step": np.array(steps), "x": np.array(steps) + 10.0 * seed},
        )

    runs = [curve(0.9, seed, [1, 3] if seed else [1, 2, 3, 4]) for seed in (0, 1, 2, 100)] + [curve(0.5, 0, [7, 8])]
    with pytest.warns(UserWarning, match="seed 5 has no x"), pytest.warns(UserWarning, match="only to step 3"):
        ax = curves.draw([*runs, curve(0.9, 5, [])], "x", Figure().subplots())
    assert [line.get_label() for line in ax.lines] == ["PPO, gamma=0.9 (4 seeds)", "PPO, gamma=0.5"]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 16], [2, 17], [3, 18]], [[7, 7], [8, 8]]]
    (band,) = ax.collections
    assert band.get_paths()[0].contains_point((2, 17))
    with pytest.raises(ValueError, match="unknown metric 'y'"):
        curves.draw(runs, "y", ax)


@shared
def test_results_and_folders_plot_and_sum_themselves_up(tmp_path):
    results = [train(tmp_path / "<runs>" / str(seed), seed=seed, eval_every=50) for seed in range(2)]
    close(results[0].plot("loss", ax=Figure().subplots()).lines[0].get_ydata(), results[0].history["loss"])
    for sources in (results, [tmp_path, tmp_path / "<runs>" / "0"]):
        (line,) = jaxrl.plot(*sources, metric="loss", ax=Figure().subplots()).lines
        close(line.get_ydata(), np.mean([result.history["loss"] for result in results], axis=0))
    score = f"{results[0].history['eval_return'][-1]:.4g}"
    assert f"task CartPole-v1; steps 100; episodes {results[0].history['episodes'].sum()}" in repr(results[0])
    assert f"<td>evaluation return</td><td>{score} (best" in results[0]._repr_html_()
    assert "&lt;runs&gt;" in results[0]._repr_html_()


@pytest.fixture
def no_screen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.mark.parametrize("suffix", [".gif", ".mp4", ".webm"])
def test_an_episode_is_recorded_frame_by_frame(tmp_path, suffix):
    env, path = jaxrl.envs.from_jax(Count(ends_at=4)), tmp_path / f"episode{suffix}"
    jaxrl.record_video(
        RandomPolicy(spec=env.spec), env, path, render=lambda state: np.full((15, 21, 3), 50 * state, np.uint8)
    )
    with av.open(path) as video:
        greys = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    np.testing.assert_allclose(greys, [0, 50, 100, 150, 200], atol=4)


@pytest.mark.usefixtures("no_screen")
@pytest.mark.parametrize("name", [name for name in jaxrl.envs.tasks() if name in gymnasium.registry])
def test_a_built_in_task_looks_as_gymnasiums_does(name):
    twin = gymnasium.make(name, render_mode="rgb_array").unwrapped
    twin.reset(seed=1)
    assert np.array_equal(jaxrl.make(name).task.render(twin.state), twin.render())


@pytest.mark.usefixtures("no_screen")
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: jaxrl.make("CartPole-v1", backend="gymnasium", num_envs=2), (600, 400)),
        (
            lambda: jaxrl.envs.wrappers.frame_stack(jaxrl.make("GridWorld-v0", map=["...", ".S.", "...", "..."]), 2),
            (120, 160),
        ),
    ],
)
def test_environments_draw_themselves(tmp_path, make, size):
    env = make()
    jaxrl.record_video(RandomPolicy(spec=env.spec), env, tmp_path / "a.gif", max_steps=7)
    with Image.open(tmp_path / "a.gif") as image:
        assert image.size == size
        assert 1 < image.n_frames <= 8


def test_recording_says_what_is_missing_and_leaves_no_file(tmp_path, monkeypatch):
    for env, name, message in [
        (ENV, "a.avi", "unknown video format"),
        (jaxrl.envs.from_jax(Count()), "a.gif", "pass render="),
        (jaxrl.envs.from_gymnasium(Counter), "a.mp4", "render_mode='rgb_array'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jaxrl.record_video(RandomPolicy(spec=env.spec), env, tmp_path / name)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[video\]"):
        jaxrl.record_video(RandomPolicy(spec=ENV.spec), ENV, tmp_path / "a.mp4")
    assert list(tmp_path.iterdir()) == []


@shared
def test_runs_are_pooled_by_their_horizon_and_those_that_diverged_are_counted(tmp_path):
    agent = AGENT.replace(learning_rate=jaxrl.schedules.Linear(start=0.0, end=1e30, begin=0.5, until=0.5))
    train(tmp_path / "extended", agent, steps=40, callbacks=[stop_at(20)])
    with pytest.warns(UserWarning, match="extending"), pytest.raises(jaxrl.TrainingError):
        train(tmp_path / "extended", agent)
    train(tmp_path / "short", agent, steps=40, seed=1, callbacks=[stop_at(20)])
    train(tmp_path / "long", agent, callbacks=[stop_at(20)])
    labels = [line.get_label() for line in jaxrl.plot(tmp_path, metric="loss", ax=Figure().subplots()).lines]
    assert labels == ["DQN, horizon=40 (2 seeds), 1 diverged", "DQN, horizon=100"]
    with pytest.warns(UserWarning, match="a horizon of 40 steps"):
        jaxrl.presets.load("dqn", "CartPole-v1", file=tmp_path / "extended" / "settings.json")


def test_a_users_text_is_drawn_as_it_is():
    history = {"step": np.array([1, 2]), "$a^^$": np.array([0.0, 1.0])}
    config = config_of(jaxrl.PPO(), ENV)
    config = replace(config, env=replace(config.env, recipe=replace(config.env.recipe, task="$x_y_z$")))
    agents = [replace(config.agent, settings={"file": file}) for file in ("$HOME/a_b_c/$X", "\\$\x1b$")]
    runs = [curves.Curve(config=replace(config, agent=agent), history=history) for agent in agents]
    curves.draw(runs, "$a^^$", (figure := Figure()).subplots())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    drawn = set(ElementTree.fromstring(svg.getvalue()).itertext())
    assert {"$a^^$", "$x_y_z$", "PPO, file=$HOME/a_b_c/$X", r"PPO, file=\$\x1b$"} <= drawn


def line_labels(*runs, **options):
    ax = jaxrl.plot(*runs, metric="x", ax=Figure().subplots(), **options)
    return [text.get_text() for text in ax.get_legend().get_texts()]


def untrained(agent=AGENT, env=ENV, seed=0, x=(1.0, 2.0)):
    """A result with real settings."""
    history = {"step": np.arange(len(x)), "x": np.array(x)}
    unused = dict.fromkeys(("policy", "best_policy", "state", "folder"))
    return jaxrl.training.Result(
        agent=agent, env=env, steps=9, history=history, _config=config_of(agent, env, seed), **unused
    )


class Paying(Counter):
    def __init__(self, pay=1.0):
        super().__init__()
        self.pay = pay


def test_other_environments_are_never_taken_for_seeds():
    python = jaxrl.envs.from_gymnasium
    pairs = {
        ("DQN, pay=1.0", "DQN, pay=9.0"): [python(lambda kw=kw: Paying(**kw)) for kw in ({"pay": 1.0}, {"pay": 9.0})],
        ("DQN, pay=low", "DQN, pay=high"): [python(functools.partial(Paying, pay=pay)) for pay in ("low", "high")],
        ("DQN, pay=2", "DQN, pay=3"): [python(Paying(2)), python(Paying(3))],
        ("DQN, pay=4", "DQN, pay=5"): [python(lambda: Paying(4)), python(lambda: Paying(5))],
        ("DQN, environment=Counter", "DQN, environment=Paying"): [python(Counter), python(Paying)],
        ("DQN, ends_at=3", "DQN, ends_at=4"): [jaxrl.envs.from_jax(Count(ends_at=end)) for end in (3, 4)],
        ("DQN, gravity=None", "DQN, gravity=5.0"): [ENV, jaxrl.make("CartPole-v1", gravity=5.0)],
        ("DQN, gravity=9.8", "DQN, gravity=5.0"): [ENV, ENV.replace(task=ENV.task.replace(gravity=5.0))],
        ("DQN, task=CartPole-v1", "DQN, task=Acrobot-v1"): [ENV, jaxrl.make("Acrobot-v1")],
    }
    for labels, envs in pairs.items():
        assert tuple(line_labels(*(untrained(env=env, seed=seed) for seed, env in enumerate(envs)))) == labels
    assert line_labels(*(untrained(env=python(lambda: Paying(2.0)), seed=seed) for seed in (0, 1))) == ["DQN (2 seeds)"]
    older, newer = (untrained(env=python(Paying), seed=seed) for seed in (0, 1))
    older = replace(older, _config=replace(older._config, env=replace(older._config.env, attributes=None)))
    assert line_labels(older, newer) == ["DQN (2 seeds)"]
    # One seed cannot give two results, so these differ in something that is not recorded.
    assert line_labels(untrained(), untrained(x=(5.0, 6.0)), untrained()) == ["DQN #1", "DQN #2"]


def test_your_own_agents_are_labelled_by_their_class_and_what_differs():
    class _Mine(jaxrl.PPO):
        pass

    runs = [untrained(_Mine(learning_rate=rate)) for rate in (1e-4, 1e-3)]
    assert line_labels(*runs, untrained()) == ["_Mine, learning_rate=0.0001", "_Mine, learning_rate=0.001", "DQN"]


def test_labels_name_the_sources_or_the_lines():
    runs = [untrained(AGENT.replace(gamma=gamma), seed=seed) for gamma in (0.5, 0.9) for seed in (0, 1)]
    assert line_labels(*runs, labels=["near", "far"]) == ["near (2 seeds)", "far (2 seeds)"]
    assert line_labels(*runs, labels=["a", "b", "c", "c"]) == ["a", "b", "c (2 seeds)"]
    assert line_labels(*runs, labels=["a"] * 4) == ["a, gamma=0.5 (2 seeds)", "a, gamma=0.9 (2 seeds)"]
    with pytest.raises(ValueError, match=r"1 names, but there are 2 lines: DQN, gamma=0\.5; DQN, gamma=0\.9"):
        line_labels(*runs, labels=["a"])


def test_several_metrics_get_a_panel_each_and_baselines_go_with_the_returns():
    run = untrained()
    run.history.update(loss=np.array([7.0, 8.0]), episode_return=np.array([3.0, 4.0]))
    heuristic = jaxrl.training.Evaluation(returns=np.array([4.0, 6.0]), lengths=np.ones(2), capped=np.zeros(2, bool))
    figure = Figure(layout="constrained")
    first = run.plot(["loss", "episode_return"], baseline={"rule": heuristic, "random": 1}, ax=figure.subplots())
    upper, lower = figure.axes
    assert (first, upper.get_ylabel(), lower.get_ylabel()) == (upper, "loss", "episode return")
    assert [[list(line.get_ydata()) for line in ax.lines] for ax in figure.axes] == [[[7, 8]], [[3, 4], [5, 5], [1, 1]]]
    assert [text.get_text() for text in lower.get_legend().get_texts()] == ["DQN", "rule", "random"]
    figure.draw_without_rendering()
    assert upper.get_position().y0 > lower.get_position().y1
    assert line_labels(run, baseline=2.5) == ["DQN", "baseline"]
    with pytest.raises(TypeError, match="baseline must be a number"):
        line_labels(run, baseline="high")


def test_smoothing_is_a_centred_moving_average():
    run = untrained(x=(0.0, 3.0, np.nan, 9.0, 0.0))
    for window, expected in ((3, [1.5, 4, 4, 4.5]), (99, [3, 3, 3, 3])):
        close(run.plot("x", smooth=window, ax=Figure().subplots()).lines[0].get_ydata(), np.array(expected))
    with pytest.raises((TypeError, ValueError), match="smooth must be"):
        run.plot("x", smooth=0.9)


@pytest.mark.parametrize(("count", "name"), [(2, "a"), (30, "a"), (12, "a long name " * 20)])
def test_a_legend_stays_in_the_figure_and_leaves_room_for_the_curves(count, name):
    figure = Figure(figsize=(7, 4), layout="constrained")
    runs = [untrained(x=(0.0, index)) for index in range(count)]
    ax = jaxrl.plot(*runs, metric="x", labels=[f"{name} {index}" for index in range(count)], ax=figure.subplots())
    figure.draw_without_rendering()
    legend, plot = ax.get_legend().get_window_extent(), ax.get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert legend.overlaps(plot) == (count == 2)
    assert (plot.size > np.array([5.5, 2.8]) * figure.dpi).all()

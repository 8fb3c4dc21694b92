"""Comparisons of agents x tasks x seeds, from Python and from the command line."""

import shutil

import gymnasium
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import jaxrl
from jaxrl.envs import from_gymnasium
from tests.cli.test_commands import jaxrl as command
from tests.cli.test_folders import FLAGS
from tests.helpers import assert_identical, contents
from tests.host.python_envs import Match
from tests.saving.small_run import AGENT, shared

pytestmark = shared
AGENTS = {"slow": AGENT, "wild/..": AGENT.replace(learning_rate=1e30)}
TASKS = {
    "pole": "CartPole-v1",
    "pays 3": from_gymnasium(lambda: gymnasium.wrappers.TransformReward(Match(), lambda _: 3.0), max_episode_steps=1),
}
OPTIONS = {"steps": {"pole": 100, "pays 3": 20}, "seeds": [3, 7], "log_every": 20}


def test_every_pair_is_its_sweep_and_a_folder_resumes_with_more_of_them(tmp_path):
    first = jaxrl.compare({"slow": AGENT}, {"pole": "CartPole-v1"}, out=tmp_path, **OPTIONS)
    kept, names = contents(tmp_path / "slow" / "pole" / "seed=3"), []
    shutil.rmtree(tmp_path / "slow" / "pole" / "seed=7")
    study = jaxrl.compare(AGENTS, TASKS, out=tmp_path, loggers=lambda name: names.append(name), **OPTIONS)
    assert contents(tmp_path / "slow" / "pole" / "seed=3") == kept
    assert (names[0], names[-1], len(names)) == ("slow/pole/seed=3", "wild%2F%2E%2E/pays 3/seed=7", 8)

    alone = jaxrl.sweep(AGENT, jaxrl.make("CartPole-v1"), **OPTIONS | {"steps": 100})
    assert_identical(*(each.policy(seed=7) for each in (alone, study.sweep("slow", "pole"))))
    assert study.returns["slow"].T.tolist() == [first.returns["slow"][:, 0].tolist(), [3, 3]]
    assert np.isnan(study.returns["wild/.."]).all()

    baselines = {"pole": (0, 500), "pays 3": (1, 5)}
    np.testing.assert_allclose(study.scores(baselines=baselines)["slow"], np.c_[alone.returns / 500, [0.5, 0.5]])
    assert study.scores()["slow"].max(0).tolist() == [1, 1]
    assert "<td>pays 3</td><td>3 [3, 3]</td><td>nan [nan, nan], 2 NaN</td>" in study._repr_html_()
    figure = study.plot(figure=Figure())
    assert [ax.get_title() for ax in figure.axes] == ["pole", "pays 3", "", "", ""]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(AGENTS)
    assert len(jaxrl.plot(study, ax=Figure().subplots()).lines) == 4

    with pytest.raises(ValueError, match="call of compare that made it"):
        jaxrl.load(tmp_path)
    with pytest.raises(ValueError, match=r"gamma is 0\.99 there"):
        jaxrl.compare({"slow": AGENT.replace(gamma=0.5)}, TASKS, out=tmp_path, **OPTIONS)


def test_ctrl_c_keeps_the_pairs_that_are_finished():
    class Interrupting:
        def open(self, settings, step):
            raise KeyboardInterrupt

        log = close = open

    def loggers(name):
        return [Interrupting()] if name.startswith("wild") else []

    with pytest.raises(KeyboardInterrupt):
        jaxrl.compare(AGENTS, {"pole": "CartPole-v1"}, loggers=loggers, **OPTIONS)
    assert [np.isnan(each).sum() for each in jaxrl.last_interrupted().returns.values()] == [0, 2]


def test_names_choose_presets_and_dicts_choose_by_task_and_agent(monkeypatch):
    monkeypatch.setattr("jaxrl.training.experiments.compare.run_comparison", lambda cells, **_: cells)
    agents = {"tuned": "ppo", "mine": {"pole": AGENT, "pays 3": "dqn"}}
    cells = jaxrl.compare(agents, TASKS, steps=9, num_envs={"tuned": None, "mine": 2})
    preset = jaxrl.presets.load("ppo", "CartPole-v1")
    assert [cell.agent for cell in cells.values()] == [preset.agent, jaxrl.PPO(), AGENT, jaxrl.DQN()]
    assert [cell.env.num_envs for cell in cells.values()] == [preset.env.num_envs, 1, 2, 1]


@pytest.mark.parametrize(
    ("agents", "tasks", "message"),
    [
        (AGENTS, ["CartPole-v1", "Pendulum-v1"], "slow on Pendulum-v1: "),
        ([AGENT], ["CartPole-v1"], "agents must be a list of names, or a dict"),
        (AGENTS, "CartPole-v1", "tasks must be a list"),
        (["ppo", "PPO"], ["CartPole-v1"], "differ in more than case"),
        ({"a": {"Chain-v0": AGENT}}, ["CartPole-v1"], "no entry for 'CartPole-v1'"),
        ({"a": jaxrl.PPO}, ["CartPole-v1"], "must be an instance"),
    ],
)
def test_a_bad_comparison_is_refused_before_anything_is_trained(tmp_path, agents, tasks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.compare(agents, tasks, steps=100, out=tmp_path / "study")
    assert contents(tmp_path) == {}


def test_the_command_prints_and_writes_its_table_and_figure_and_its_folder_loads(capsys, tmp_path):
    small = "hidden=4 warmup_steps=10 buffer_size=50 batch_size=4 gamma=0.9 near.gamma=0.5"
    outputs = f"--out {tmp_path}/runs --table {tmp_path}/a.tex --figure {tmp_path}/a.png --tensorboard"
    line = f"compare dqn near=dqn --tasks CartPole-v1 --steps 100 --seeds 2 --num-envs 1 --set {small} {outputs}"
    status, out, _ = command(capsys, f"{line} --baselines CartPole-v1=0,500")
    study, baselines = jaxrl.load(tmp_path / "runs"), {"CartPole-v1": (0, 500)}
    assert (status, out) == (0, study.table(baselines=baselines) + "\n")
    assert (tmp_path / "a.tex").read_text() == study.table(format="latex", baselines=baselines) + "\n"
    assert [study.sweep(name, "CartPole-v1").member(seed=1).agent.gamma for name in study.agents] == [0.9, 0.5]
    assert len(list(tmp_path.glob("runs/*/CartPole-v1/seed=*/tensorboard/events*"))) == 4
    with Image.open(tmp_path / "a.png") as image:
        assert image.width > image.height > 500


def test_the_sweep_command_takes_points_and_task_settings(capsys, tmp_path):
    points = "--point gamma=0.5 task.gravity=1 --point gamma=0.9"
    line = f"sweep dqn CartPole-v1 {FLAGS} --seeds 2 {points} --grid task.force=5,10 --out {tmp_path}"
    assert command(capsys, line)[0] == 0
    member = jaxrl.load(tmp_path).member(point=0, force=5, seed=0)
    assert (member.agent.gamma, member.env.task.gravity, member.env.task.force) == (0.5, 1, 5)

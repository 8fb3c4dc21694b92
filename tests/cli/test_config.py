"""Presets and config files."""

import dataclasses

import gymnasium
import pytest

import jaxrl
from jaxrl import presets, replay, schedules
from jaxrl.agents.settings import config_text
from jaxrl.presets import config
from tests.helpers import ALGORITHMS
from tests.host.python_envs import Counter

TOML = """steps = 100_000
hidden = [32, 16]
sampler = {type = "prioritized", beta = "linear(start=0.4, end=1)"}
max_grad_norm = "none"
"""
JSON = """{"steps": 1e5, "hidden": [32, 16], "max-grad-norm": null,
"sampler": "prioritized(beta=linear(start=0.4, end=1))"}"""


def load(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return presets.load("dqn", "MountainCar-v0", file=path)


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.JSON", JSON)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_overrides_the_preset_however_it_was_saved(tmp_path, name, text, encoding, newline):
    config = load(tmp_path / name, text.replace("\n", newline).encode(encoding))
    sampler = replay.Prioritized(beta=schedules.Linear(start=0.4, end=1.0))
    preset = presets.load("dqn", "MountainCar-v0").agent
    assert preset != jaxrl.DQN()
    assert config.agent == preset.replace(hidden=(32, 16), sampler=sampler, max_grad_norm=None)
    assert config.options["steps"] == 100_000


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "gama = 0.9", "did you mean 'gamma'"),
        ("a.toml", "gamma = ", "Invalid value"),
        ("a.toml", "gamma = true", "gamma must be a number"),
        ("a.toml", "n_step = 1\nn-step = 2", "n_step is given twice"),
        ("a.json", '{"gamma": 0.5, "gamma": 0.6}', "gamma is given twice"),
        ("a.json", "[]", "expected an object"),
        ("a.toml", 'epsilon = "linaer(start=1, end=0)"', "did you mean 'linear'"),
        ("a.toml", 'epsilon = "polynomial(start=1)"', "polynomial needs end"),
        ("a.toml", "gamma = \"__import__('os').getpid()\"", "cannot read"),
        ("a.toml", 'network = "my.Net"', "network"),
        pytest.param("a.json", '{"hidden": %s}' % ("[" * 5000 + "]" * 5000), "nested too deeply", id="deep JSON"),
        pytest.param("a.toml", "hidden = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep TOML"),
        pytest.param("a.toml", "task_settings" + ".a" * 990 + " = 1", "task_settings is nested more", id="deep keys"),
        # From 1,000 parts on, later Pythons refuse the key themselves.
        pytest.param("a.toml", "task_settings" + ".a" * 2000 + " = 1", "nested (more|too deeply)", id="deeper keys"),
        pytest.param("a.toml", f'gamma = "{"-" * 100_000}1"', "cannot read .* as gamma", id="deep text"),
        pytest.param("a.toml", "gamma = 1" + "0" * 400, "gamma is too large", id="huge number"),
        pytest.param("a.toml", "steps = 1" + "0" * 400, "steps is too large", id="huge count"),
        ("a.toml", "target_period = 2147483648", "target_period must be at most 2,147,483,647"),
        ("a.toml", 'task_settings = "a=1, a=2"', "each name once"),
        ("a.yaml", "gamma: 0.9", ".toml or .json"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load(tmp_path / name, text)


def test_sizes_in_quotes_and_pasted_spaces_are_read():
    overrides = {"hidden": ["8", "1e1"], "clip": "linear(start=1,\xa0end=0)"}
    agent = presets.load("ppo", "CartPole-v1", overrides=overrides).agent
    assert (agent.hidden, agent.clip.end) == ((8, 10), 0)


WITHOUT_PRESETS = ("iql", "td3bc", "c51", "rainbow", "ppolagrangian", "dagger")


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in WITHOUT_PRESETS])
def test_every_preset_loads_and_its_settings_read_back_as_written(algorithm):
    assert presets.available()[algorithm]
    for task in presets.available()[algorithm]:
        chosen = config.chosen_settings(algorithm, task)
        agent = ALGORITHMS[algorithm](**{name: chosen[name] for name in chosen.keys() - config.RUN_SETTINGS})
        written = {f.name: config_text.write(getattr(agent, f.name)) for f in dataclasses.fields(agent) if f.init}
        tasks = ("Pendulum-v1", "CartPole-v1", "Spread-v0")
        built_in = next(name for name in tasks if agent.supports(jaxrl.make(name).action_space))
        assert presets.load(algorithm, built_in, overrides=written).agent == agent


@pytest.fixture
def given(monkeypatch):
    """What the task "Spy-v0" was last made with."""

    def spy(**settings):
        seen.update(settings)
        return Counter()

    seen = {}
    monkeypatch.setitem(gymnasium.registry, "Spy-v0", gymnasium.envs.registration.EnvSpec("Spy-v0", spy))
    return seen


def test_a_tasks_settings_arrive_as_they_were_typed(given):
    text = """path='é/my-robot.xml',\xa0label="a  b's\xa0", type='hard', name=two-arm, """
    text += "word='none', rows='a-b\nc', on=true"
    presets.load("ppo", "Spy-v0", overrides={"task_settings": text})
    expected = {"path": "é/my-robot.xml", "label": "a  b's\xa0", "type": "hard", "name": "two-arm", "word": "none"}
    assert given == expected | {"rows": "a-b\nc", "on": True}
    with pytest.raises(ValueError, match="num_envs is a setting of the run"):
        presets.load("ppo", "Spy-v0", overrides={"task_settings": "num_envs=2"})


def test_keys_within_a_tasks_setting_keep_their_dashes(given, tmp_path):
    (tmp_path / "a.json").write_text('{"task-settings": {"max-speed": {"left-arm": 1, "left_arm": 2}}}')
    presets.load("ppo", "Spy-v0", file=tmp_path / "a.json")
    assert given == {"max_speed": {"left-arm": 1, "left_arm": 2}}

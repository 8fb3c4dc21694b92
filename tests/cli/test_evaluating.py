"""The evaluation that ends a command, on a clock that gains a second whenever it is read."""

import itertools
import types

import pytest

from jaxrl.cli import evaluating
from jaxrl.envs import from_gymnasium, from_jax
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import Count
from tests.host.python_envs import Counter


def endless(env, result):
    return *result[:3], False, {}


@pytest.fixture
def evaluate(monkeypatch, caplog):
    monkeypatch.setattr(evaluating, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    caplog.set_level("INFO", "jaxrl")
    return lambda env: evaluating.after_training(RandomPolicy(spec=env.spec), env, episodes=100, seed=0, progress=True)


@pytest.mark.parametrize("env", [from_gymnasium(lambda: Counter(endless)), from_jax(Count())], ids=["python", "jax"])
def test_an_endless_episode_reports_progress_and_is_stopped(evaluate, caplog, env):
    with pytest.warns(UserWarning, match="episodes were stopped"):
        score = evaluate(env)
    assert score.capped.all()
    assert score.lengths.max() < 100_000
    assert caplog.text.count("evaluating: 0 of 100 episodes") == 5
    assert "stopped evaluating after 30 s, as the task has no time limit" in caplog.text


def test_the_episodes_that_ended_in_time_are_kept(evaluate):
    assert evaluate(from_gymnasium(Counter)).returns.tolist() == [2] * 30


def test_a_task_with_a_time_limit_plays_every_episode(evaluate):
    assert evaluate(from_gymnasium(Counter, max_episode_steps=2)).returns.tolist() == [2] * 100

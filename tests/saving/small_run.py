"""One small run, whose compilations the tests of saving share."""

from pathlib import Path

import pytest

import jaxrl
from jaxrl.training.plan import Plan

AGENT = jaxrl.DQN(hidden=(4,), warmup_steps=10, buffer_size=50, batch_size=4, normalize_observations=True)
ENV = jaxrl.make("CartPole-v1")
RELEASED = Path(__file__).with_name("formats") / "1"
shared = pytest.mark.xdist_group("saving")


def config_of(agent, env, seed=0, **options):
    """What a run's folder would keep."""
    return Plan(steps=9, env=env, agent=agent, **options).config(agent, seed)


def train(out, agent=AGENT, env=ENV, **options):
    return jaxrl.train(agent, env, out=out, **{"steps": 100, "log_every": 20} | options)

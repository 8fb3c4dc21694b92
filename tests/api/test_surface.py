"""A program written against one release works in every later one."""

import json

import pytest

import jaxrl
from tests.api import surface

RECORDED = json.loads(surface.SNAPSHOT.read_text())


def test_no_released_name_argument_flag_or_default_has_gone_or_changed():
    assert surface.missing(RECORDED, surface.facts()) == []


def test_all_that_is_public_is_recorded():
    assert surface.missing(surface.facts(), RECORDED) == [], "if it is to stay for ever: python -m tests.api.surface"


@pytest.mark.parametrize(
    ("sync", "lost"),
    [
        (lambda *, online, target, tau=1.0, step=0, period=1, new=None: None, []),
        (lambda *, online, target, tau=0.5, step=0, period=1: None, ["tau=1.0"]),
        (lambda *, online, target, tau=1.0, step=0: None, ["period=1"]),
        (lambda *, source, target, tau=1.0, step=0, period=1: None, ["needs (online, target)"]),
        (lambda *, online, target, new, tau=1.0, step=0, period=1: None, ["needs (online, target)"]),
    ],
    ids=["a new option", "another default", "an option gone", "a new name", "a new need"],
)
def test_each_kind_of_break_is_noticed(monkeypatch, sync, lost):
    monkeypatch.setattr(jaxrl.targets, "sync", sync)
    assert surface.missing(RECORDED, surface.facts()) == [f"jaxrl.targets.sync: {fact}" for fact in lost]


def test_a_name_a_method_or_a_flag_that_goes_is_noticed(monkeypatch):
    monkeypatch.setattr(jaxrl.returns, "__all__", [name for name in jaxrl.returns.__all__ if name != "gae"])
    monkeypatch.delattr(jaxrl.DQN, "q_values")
    monkeypatch.delattr(jaxrl.training.SweepResult, "iqm")
    monkeypatch.setitem(jaxrl.presets.config.RUN_DEFAULTS, "seed", 1)
    lost = "\n".join(surface.missing(RECORDED, surface.facts()))
    for fact in ("jaxrl.returns.gae: needs", "DQN: .q_values needs", "SweepResult: .iqm", "jaxrl train: --seed X [0]"):
        assert fact in lost


def test_every_public_object_has_a_docstring():
    objects = {f"{module}.{name}": each for module, named in surface.modules() for name, each in named.items()}
    objects = {path: each for path, each in objects.items() if not surface.is_alias(path.split(".")[-1], each)}
    # A dataclass without one is given its signature.
    assert [name for name, each in objects.items() if (each.__doc__ or "").startswith(f"{each.__name__}(")] == []
    assert [name for name, each in objects.items() if not each.__doc__] == []

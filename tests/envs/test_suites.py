"""What is said of a task whose package is missing, or unknown. tests/extras has the packages themselves."""

import sys

import pytest

import jaxrl


@pytest.mark.parametrize(
    ("name", "backend", "package", "advice"),
    [
        ("MiniGrid-Empty-5x5-v0", None, "minigrid", r"\[minigrid\]"),
        ("MinAtar/Breakout-v1", None, "minatar", r"\[minatar\]"),
        ("highway-fast-v0", None, "highway_env", r"\[highway\]"),
        ("FetchReach-v4", "gymnasium", "gymnasium_robotics", r"\[robotics\]"),
        ("Snake-v1", "jumanji", "jumanji", r"\[jumanji\]"),
        ("Craftax-Symbolic-v1", "craftax", "craftax", r"\[craftax\]"),
        ("2048", "pgx", "pgx", r"\[pgx\]"),
        ("Breakout-MinAtar", "gymnax", "gymnax", r"older than 0.12.*minatar-breakout with the backend pgx.*\[gymnax\]"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, name, backend, package, advice):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=advice):
        jaxrl.make(name, backend=backend)


@pytest.mark.parametrize("backend", [None, "gymnasium"])
@pytest.mark.parametrize("name", ["PandaReach-v3", "PointGate-v0", "Snake-v1", "SafetyPointGoal1-v0"])
def test_an_unknown_id_hints_at_a_module_and_at_no_look_alike(name, backend):
    with pytest.raises(ValueError, match=rf"^unknown task '{name}'\. .*module:ID"):
        jaxrl.make(name, backend=backend)

"""`make test-oldest` runs on the very versions that pyproject.toml gives as the lowest."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def test_each_lower_bound_is_what_is_installed():
    needs = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["export"])
    lowest = {need.name: Version(each.version) for need in needs for each in need.specifier if each.operator == ">="}
    assert "jax" in lowest
    assert {name: Version(version(name)) for name in lowest} == lowest

"""The built-in algorithms are made of public names only, so that anyone can copy one and change it."""

import ast
import inspect
from pathlib import Path

import pytest

import jaxrl
from tests.api import surface

FILES = sorted(path for path in Path(jaxrl.agents.__file__).parent.glob("*.py") if path.stem != "__init__")
PARTS = [
    path for path in FILES if inspect.ismodule(getattr(jaxrl.agents, path.stem)) and path.stem in jaxrl.agents.__all__
]
ALGORITHMS = [path for path in FILES if path not in PARTS]
PUBLIC = {name: __import__(name, fromlist=["__all__"]) for name, _ in surface.modules()}


def private_names(source):
    """What it takes from jaxrl that is neither public nor in another algorithm's file."""
    nodes, modules, found = list(ast.walk(ast.parse(source))), {}, []
    siblings = {f"jaxrl.agents.{path.stem}" for path in ALGORITHMS}
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [each.name for each in node.names if each.name.startswith("jaxrl")]
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("jaxrl")):
            for each in () if node.module in siblings else node.names:
                if each.name not in getattr(PUBLIC.get(node.module), "__all__", ()):
                    found.append(f"{node.module}.{each.name}")
                elif inspect.ismodule(value := getattr(PUBLIC[node.module], each.name)):
                    modules[each.asname or each.name] = value
    own = {
        node.name
        for path in ALGORITHMS
        for node in ast.walk(ast.parse(path.read_text()))
        if hasattr(node, "body") and hasattr(node, "name")
    }
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        module = modules.get(getattr(node.value, "id", None))
        if (module and node.attr not in module.__all__) or (
            node.attr[:1] == "_" != node.attr[1:2] and node.attr not in own
        ):
            found.append(ast.unparse(node))
    return found


@pytest.mark.parametrize("path", ALGORITHMS, ids=lambda path: path.stem)
def test_an_algorithm_uses_only_public_names(path):
    assert private_names(path.read_text()) == []


def test_every_built_in_agent_is_in_one_of_those_files():
    assert {Path(inspect.getfile(cls)) for cls in jaxrl.agents.BUILT_IN} <= set(ALGORITHMS)


@pytest.mark.parametrize(
    "source",
    [
        "from jaxrl.core import shards",
        "from jaxrl.agents.common.base import BaseAgent",
        "from jaxrl.agents import BUILT_IN",
        "import jaxrl.parallel",
        "from jaxrl import schedules\nschedules.check",
        "self._feed",
    ],
)
def test_a_private_name_is_noticed(source):
    assert len(private_names(source)) == 1

"""The built-in algorithms are made of public objects only, so that anyone can copy one and change it."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import jaxrl
from tests.api import surface

AGENTS = Path(jaxrl.agents.__file__).parent
PARTS = {"__init__.py", "checks.py", "rules.py", "common", "settings"}
ALGORITHMS = sorted(path for path in AGENTS.rglob("*.py") if not PARTS & set(path.relative_to(AGENTS).parts))
SIBLINGS = {".".join(path.relative_to(AGENTS.parents[1]).with_suffix("").parts) for path in ALGORITHMS}
MODULES = [importlib.import_module(name) for name, _ in surface.modules()]
PUBLIC = {id(getattr(module, name)) for module in MODULES for name in module.__all__}


def private_names(source):
    """What it takes from jaxrl that is neither public nor in another algorithm's file; and others' private members."""
    nodes, modules, found = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [each.name for each in node.names if each.name.startswith("jaxrl")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrl") and node.module not in SIBLINGS:
            for each in node.names:
                value = getattr(__import__(node.module, fromlist=[each.name]), each.name)
                if id(value) in PUBLIC and inspect.ismodule(value):
                    modules[each.asname or each.name] = value
                elif id(value) not in PUBLIC and f"{node.module}.{each.name}" not in SIBLINGS:
                    found.append(f"{node.module}.{each.name}")
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        module = modules.get(getattr(node.value, "id", None))
        is_private = node.attr[:1] == "_" != node.attr[1:2]
        if (module and node.attr not in module.__all__) or (is_private and node.attr not in own):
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
        "from jaxrl.core import validate",
        "from jaxrl.agents.common.recurrent import Feed",
        "from jaxrl.agents import BUILT_IN",
        "import jaxrl.core.validate",
        "from jaxrl import schedules\nschedules.check",
        "self._feed",
    ],
)
def test_a_private_name_is_noticed(source):
    assert len(private_names(source)) == 1

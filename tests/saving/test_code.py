"""Edits to the user's code are noticed by name, and nothing else is."""

import ast
import itertools
import json
import linecache
import sys

import pytest

import jaxrl
from jaxrl.storage.run_config import RunConfig
from tests.saving.small_run import AGENT, ENV, config_of

SIMULATOR = '''
import dataclasses
import functools

import flax.linen as nn
import gymnasium
import jax
import numpy as np

import jaxrl

PRICE, COSTS, TARIFF = 2.0, {"late": 3, "early": 1}, np.arange(50.0)
CONFIG, PASSWORD = {"fee": 7, "steps": 100}, "hunter2"
LOG, CALLS, STATS = ["start"], 0, {"steps": 0}


@dataclasses.dataclass
class Physics:
    drag: float = 0.25


class Market:
    def __init__(self):
        self.spread = 0.125


MARKET = Market()


@functools.cache
def bonus(kind, rate=1.5):
    """Pay for punctuality."""
    return rate * COSTS[kind] + CONFIG["fee"] + TARIFF[3]  # In cents.


class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(2)
    made, penalty = 0, 10

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}


class Shop(Base):
    def __init__(self, size=5):
        type(self).made += 1
        self.size, self.physics, self.password = size, Physics(), PASSWORD

    @property
    def tax(self):
        return 0.19

    def step(self, action):
        global CALLS
        CALLS += 1
        LOG.append(action)
        STATS["steps"] += 1
        is_open = (action and self.size > 1) or self.made
        reward = PRICE * action - self.penalty * self.tax + bonus("late") * MARKET.spread
        return np.zeros(4, np.float32), reward, is_open, False, {}


class Shaped(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 100


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(3)(obs))


@jax.jit
def squares(x):
    return x**2


def loss(context):
    return squares(0.01), {}


def harder(report):
    return {"size": 6}


def unused():
    return "never called"


def make():
    return Shaped(Shop())
'''
EDITS = {
    "Shop.step": ("PRICE * action -", "PRICE * action +"),
    "Base.reset": ("return np.zeros(4, np.float32), {}", "return np.ones(4, np.float32), {}"),
    "Shop.tax": ("0.19", "0.2"),
    "Shop.close": ("    @property", "    def close(self): ...\n    @property"),
    "Shaped.reward": ("/ 100", "/ 10"),
    "Torso.__call__": ("nn.tanh", "nn.relu"),
    "bonus": ("rate * COSTS", "rate / COSTS"),
    "squares": ("x**2", "x**4"),
    "loss": ("0.01", "0.1"),
    "harder": ('"size": 6', '"size": 7'),
    "PRICE in Shop.step": ("= 2.0", "= 2.5"),
    "COSTS in bonus": ('"early": 1', '"early": 2'),
    "CONFIG.fee in bonus": ('"fee": 7', '"fee": 8'),
    "TARIFF in bonus": ("arange(50.0)", "arange(1.0, 51.0)"),
    "PASSWORD": ("hunter2", "hunter3"),
    "Base.penalty": ("0, 10", "0, 20"),
    "Physics.drag": ("0.25", "0.5"),
    "MARKET.spread": ("MARKET = Market()", "MARKET = Market()\nMARKET.spread = 1"),
    "the default rate of bonus": ("rate=1.5", "rate=2"),
}
HARMLESS = {
    "a comment": lambda text: text.replace("# In cents.", "# In euros.\n    # Really."),
    "a docstring": lambda text: text.replace("Pay for punctuality.", "Other words.").replace(
        "def step(self, action):", 'def step(self, action):\n        "Sell."'
    ),
    "formatting": lambda text: "\n\n" + ast.unparse(ast.parse(text)),
    "line breaks": lambda text: text.replace(
        "(action and self.size > 1) or self.made", "(\n(action\nand self.size > 1)\nor self.made)"
    ),
    "an annotation": lambda text: text.replace("def bonus(kind,", "def bonus(kind: str,"),
    "code that is not used": lambda text: text.replace("never called", "still not"),
    "a config's other entries": lambda text: text.replace('"steps": 100', '"steps": 200'),
}
_cells = itertools.count()


def in_a_file(source, tmp_path):
    (path := tmp_path / f"shop{next(_cells)}.py").write_text(source)
    exec(compile(source, str(path), "exec"), names := {"__name__": "__main__", "__file__": str(path)})
    return names


def in_a_notebook(source, tmp_path):
    """As IPython runs a cell: statement by statement, with the text in `linecache` alone."""
    name, names = f"<ipython-input-{next(_cells)}>", {"__name__": "__main__"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), name, "exec"), names)
    return names


def without_source(source, tmp_path):
    exec(source, names := {"__name__": "__main__"})
    return names


def stored(names):
    agent = AGENT.replace(network=names["Torso"](), extra_loss=names["loss"])
    table = config_of(agent, jaxrl.envs.from_gymnasium(names["make"]), curriculum=names["harder"]).table()
    text = json.dumps(table)
    assert "hunter" not in text
    return RunConfig.from_table(json.loads(text)).code


@pytest.mark.parametrize("run", [in_a_file, in_a_notebook, without_source])
def test_each_edit_is_named(run, tmp_path):
    saved = stored(run(SIMULATOR, tmp_path))
    for name, (old, new) in EDITS.items():
        assert SIMULATOR.count(old) == 1
        (found,) = saved.changes(stored(run(SIMULATOR.replace(old, new), tmp_path)))
        assert name in found


@pytest.mark.parametrize("run", [in_a_file, in_a_notebook])
@pytest.mark.parametrize("rewrite", HARMLESS.values(), ids=HARMLESS)
def test_what_changes_no_result_does_not_count(run, rewrite, tmp_path):
    assert rewrite(SIMULATOR) != SIMULATOR
    assert stored(in_a_file(SIMULATOR, tmp_path)).changes(stored(run(rewrite(SIMULATOR), tmp_path))) == []


def test_counters_and_logs_do_not_count(tmp_path):
    saved = stored(names := in_a_file(SIMULATOR, tmp_path))
    names["make"]().step(1)
    assert (names["CALLS"], names["LOG"]) == (1, ["start", 1])
    assert saved.changes(stored(names)) == []


def test_the_code_that_runs_counts_and_not_its_file(tmp_path):
    edited = SIMULATOR.replace(*EDITS["Shop.step"])
    names = in_a_file(SIMULATOR, tmp_path)
    with open(names["__file__"], "w") as file:
        file.write(edited)
    assert stored(names).changes(stored(in_a_file(edited, tmp_path))) == ["Shop.step changed"]
    assert stored(names).changes(stored(in_a_file(SIMULATOR, tmp_path))) == []


def test_another_python_compares_the_source(tmp_path):
    saved = stored(in_a_file(SIMULATOR, tmp_path))
    definitions = {name: [syntax, "compiled otherwise"] for name, (syntax, _) in saved.definitions.items()}
    saved = type(saved)(python="3.0", definitions=definitions, values=saved.values, arguments={})
    assert saved.changes(stored(in_a_file(SIMULATOR, tmp_path))) == []
    assert saved.changes(stored(in_a_file(SIMULATOR.replace(*EDITS["bonus"]), tmp_path))) == ["bonus changed"]


def test_a_jax_task_its_wrappers_function_and_an_instances_arguments_count(tmp_path):
    source = """
import jaxrl
class Heavy(jaxrl.envs.CartPole):
    def step(self, key, state, action):
        return super().step(key, state, 1 - action)
def shaped(reward):
    return reward - 1
"""

    def code(source):
        names = in_a_file(source, tmp_path)
        env = jaxrl.envs.wrappers.transform_reward(ENV.replace(task=names["Heavy"]()), names["shaped"])
        return config_of(AGENT, env).code

    assert "Heavy.step in shop" in code(source).changes(code(source.replace("1 - action", "action")))[0]
    assert "shaped in shop" in code(source).changes(code(source.replace("reward - 1", "reward")))[0]
    shop = in_a_file(SIMULATOR, tmp_path)["Shop"]
    small, large = (config_of(AGENT, jaxrl.envs.from_gymnasium(shop(size))).code for size in (1, 2))
    assert small.changes(large) == ["the environment's size changed"]


@pytest.mark.parametrize("name", ["{folder}/plant.py:Plant", "plant:Plant"])
def test_make_runs_an_edited_file_or_neighbour_again_and_the_edit_is_noticed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    plant = """
import plant_prices
from tests.host.python_envs import Counter
class Plant(Counter):
    def step(self, action):
        from plant_taxes import TAX
        return super().step(action)[0], plant_prices.PRICE * 1 - TAX, True, False, {}
"""

    def made(**files):
        for stem, text in files.items():
            (tmp_path / f"{stem}.py").write_text(text)
        env = jaxrl.make(name.format(folder=tmp_path))
        return config_of(AGENT, env).code, jaxrl.data.record(
            lambda obs: env.action_space.sample(), env, episodes=1
        ).returns[0]

    try:
        runs = [made(plant=plant, plant_prices="PRICE = 5", plant_taxes="TAX = 1"), made()]
        runs += [made(plant=plant.replace("* 1", "* 2")), made(plant_prices="PRICE = 7"), made(plant_taxes="TAX = 3")]
    finally:
        for module in ("plant", "plant_prices", "plant_taxes"):
            sys.modules.pop(module, None)
    assert [paid for _, paid in runs] == [4, 4, 9, 13, 11]
    assert [before.changes(after) for (before, _), (after, _) in itertools.pairwise(runs)] == [
        [],
        ["Plant.step in plant.py changed"],
        ["plant_prices.PRICE in Plant.step changed"],
        ["the module plant_taxes changed"],
    ]

"""Edits to the user's code are noticed by name, and nothing else is."""

import ast
import itertools
import json
import linecache
import sys

import flax.linen as nn
import pytest

import jaxrl
from jaxrl.storage.run_config import RunConfig
from tests import contract
from tests.helpers import stop_at
from tests.saving.small_run import AGENT, ENV, config_of

SIMULATOR = '''
import dataclasses
import functools

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl

PRICE, COSTS, TARIFF = 2.0, {"late": 3, "early": 1}, np.arange(50.0)
CONFIG, PASSWORD = {"fee": 7, "steps": 100}, "hunter2"
RATES, PITS, WEIGHTS = {"tip": 0.5, "steps": 1}, [1], jnp.ones(2)
ACTIVATION, DISCOUNT = nn.gelu, functools.partial(round, ndigits=2)
LOG, CALLS = ["start"], 0


@dataclasses.dataclass
class Physics:
    drag: float = 0.25


class Market:
    def __init__(self):
        self.spread = 0.125


MARKET = Market()


class Settings:
    rent, total_steps = 30, 1000


@np.vectorize
def wear(x):
    return x * 0.9


def fine(x):
    return x + 4


TERMS = [(fine, 0.75)]


@functools.cache
def bonus(kind, rate=1.5):
    """Pay for punctuality."""
    return rate * COSTS[kind] + CONFIG["fee"] + TARIFF[3]  # In cents.


class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(2)
    made, penalty = 0, 10

    def reset(self, *, seed=None, options=None):
        self.tip, self.rent, self.weights = RATES.get("tip"), Settings.rent, WEIGHTS.at[0].add(1)
        self.extras = PITS, DISCOUNT, TERMS, wear, self.physics.drag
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
        is_open = (action and self.size > 1) or self.made
        reward = PRICE * action - self.penalty * self.tax + bonus("late") * MARKET.spread
        return np.zeros(4, np.float32), reward, is_open, False, {}


class Shaped(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 100


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(ACTIVATION(nn.Dense(3)(obs)))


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
    "RATES.tip": ('"tip": 0.5', '"tip": 0.6'),
    "Settings.rent": ("= 30,", "= 31,"),
    "WEIGHTS": ("jnp.ones(2)", "jnp.zeros(2)"),
    "PITS": ("[1], jnp", "[], jnp"),
    "ACTIVATION": ("nn.gelu", "nn.silu"),
    "DISCOUNT": ("ndigits=2", "ndigits=3"),
    "TERMS": ("0.75", "0.8"),
    "fine": ("x + 4", "x + 5"),
    "wear": ("x * 0.9", "x * 0.8"),
    "Base.penalty": ("penalty = 0, 10", "penalty = 0, 20"),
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
    "a config's other entries": lambda text: text.replace('"steps": 1', '"steps": 2').replace("30, 1000", "30, 2000"),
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
    agent = AGENT.replace(network=nn.remat(names["Torso"])(), extra_loss=names["loss"])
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


def test_what_a_run_changes_through_another_name_is_state_too(tmp_path):
    source = """
from tests.host.python_envs import Counter
VISITS, PAY = {"steps": 0}, 1.0
def count(table):
    table["steps"] += PAY
class Visited(Counter):
    def step(self, action):
        count(VISITS)
        return super().step(action)
"""
    names = in_a_file(source, tmp_path)

    def run(steps):
        env = jaxrl.envs.from_gymnasium(names["Visited"])
        return jaxrl.train(contract.Recorder(), env, steps=20, out=tmp_path / "run", callbacks=[stop_at(steps)]).steps

    assert (run(5), run(10), names["VISITS"]) == (5, 10, {"steps": 20})  # Each had played one rollout ahead.
    names["PAY"] = 2.0
    with pytest.raises(ValueError, match="change: PAY in count changed"):
        run(15)


def test_modules_count_through_packages_and_on_disk_where_workers_import_them(tmp_path, monkeypatch):
    files = {"__init__": "", "costs/__init__": "", "costs/fees": "from mill.rates import RATE\ndef fee(): return RATE"}
    files |= {
        "rates": "RATE = 1",
        "late": "from mill.late_rates import RATE",
        "late_rates": "RATE = 1",
        "settings": "SIZE = 1",
    }
    files["env"] = """
import mill.costs.fees, mill.settings
from tests.host.python_envs import Counter
class Mill(Counter):
    def step(self, action):
        from mill import late
        self.settings = mill.settings
        return mill.costs.fees.fee() + late.RATE + self.settings.SIZE
"""
    (tmp_path / "mill/costs").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)

    def code(**edits):
        for name, text in edits.items():
            (tmp_path / f"mill/{name}.py").write_text(text)
        return config_of(AGENT, jaxrl.make("mill.env:Mill")).code

    try:
        first = code(**files)
        sys.modules["mill.settings"].SIZE = 2
        steps = [first, code(), code(rates="RATE = 2"), code(late_rates="RATE = 2")]
        assert sys.modules["mill.settings"].SIZE == 2  # It has not been edited, so it is not run again.
        in_workers = jaxrl.make("mill.env:Mill", processes=1)
        before = config_of(AGENT, in_workers).code
        (tmp_path / "mill/rates.py").write_text("RATE = 3")
        assert before.changes(config_of(AGENT, in_workers).code) == ["the module mill.rates changed"]
    finally:
        for module in [name for name in sys.modules if name.partition(".")[0] == "mill"]:
            del sys.modules[module]
    found = [before.changes(after) for before, after in itertools.pairwise(steps)]
    assert found == [
        ["mill.settings.SIZE changed"],
        ["mill.costs.fees.RATE, RATE in fee changed"],
        ["the module mill.late_rates changed"],
    ]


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
        ["plant_prices.PRICE changed"],
        ["the module plant_taxes changed"],
    ]

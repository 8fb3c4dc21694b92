"""A folder notices other arguments of the user's code, and nothing that changes by itself."""

import argparse
import dataclasses
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
from gymnasium.vector import SyncVectorEnv

from jaxrl.envs import from_gymnasium, wrappers
from jaxrl.storage.run_config import RunConfig
from tests.host.python_envs import Counter
from tests.saving.small_run import AGENT, ENV, config_of


class Level(Counter):
    def __init__(self, *_, **__):
        super().__init__()


@dataclasses.dataclass
class Config:
    level: str
    steps: int = 0

    def make(self):
        return Level(self.level)


class Maker:
    def __init__(self, level):
        self.level = level

    def __call__(self):
        return Level(self.level)


def table(env, agent=AGENT):
    env = env if hasattr(env, "num_envs") else from_gymnasium(env)
    return json.loads(json.dumps(config_of(agent, env).table(), allow_nan=False))


def changes(saved, given):
    return "; ".join(RunConfig.from_table(saved).code.changes(RunConfig.from_table(given).code))


def using(value):
    return lambda: Level(value)


def cyclic(level):
    graph = {"level": level}
    graph.update(dict.fromkeys(range(50), graph))
    return graph


FACTORIES = {
    "keyword": lambda x: partial(Level, level=x),
    "positional": lambda x: partial(Level, x),
    "nested": lambda x: partial(Level, options={"walls": [(0, x)], "hook": print}),
    "long": lambda x: partial(Level, ["wall"] * 1000 + [x]),
    "large table": lambda x: partial(Level, dict.fromkeys(range(1000), x)),
    "cycle": lambda x: partial(Level, cyclic(x)),
    "path": lambda x: partial(Level, Path(x)),
    "array": lambda x: partial(Level, np.frombuffer(x.encode() * 9, np.uint8)),
    "absent": lambda x: partial(Level, level=x) if x == "hard" else Level,
    "closure": using,
    "default": lambda x: lambda level=x: Level(level),
    "literal": lambda x: (lambda: Level("easy")) if x == "easy" else (lambda: Level("hard")),
    "global": lambda x: eval("lambda: Level(level)", {"Level": Level, "level": x}),
    "config": lambda x: using(Config(x)),
    "namespace": lambda x: using(argparse.Namespace(level=x)),
    "method": lambda x: Config(x).make,
    "callable": Maker,
    "within another": lambda x: partial(lambda inner: inner(), using(x)),
    "second of a list": lambda x: [Level, using(x)],
    "vector": lambda x: partial(SyncVectorEnv, (using(x),)),
    "wrapper": lambda x: wrappers.transform_reward(ENV, lambda reward: reward * len(x)),
}


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
def test_another_plain_argument_is_refused(factory):
    saved = table(factory("easy"))
    assert changes(saved, table(factory("easy"))) == ""
    assert re.match(r"(factory|environment).* there, but", changes(saved, table(factory("hard"))))


def test_the_argument_is_named_also_in_an_agents_code():
    def agent(kind):
        return AGENT.replace(optimizer=lambda rate: getattr(optax, kind)(rate))

    found = changes(table(ENV, agent("adam")), table(ENV, agent("sgd")))
    assert found == "agent.optimizer.kind is 'adam' there, but 'sgd' here"


def test_logs_objects_rendering_and_unused_parts_of_a_config_may_differ():
    def factories(steps):
        log, config, thing = ["made"] * steps, Config("easy", steps), object()
        return [
            lambda: Level(log.append("made")),
            lambda: Level(config.level, thing),
            config.make,
            partial(Level, render_mode=str(steps)),
            using([0] * (steps - 1)),
        ]

    assert changes(table(factories(1)), table(factories(2))) == ""


def test_a_secret_is_compared_but_not_stored():
    saved = table(partial(Level, api_key="hunter2"))
    assert "hunter2" not in json.dumps(saved)
    assert "api_key" in changes(saved, table(partial(Level, api_key="hunter3")))


def test_a_folder_from_before_arguments_were_recorded_or_from_another_python_resumes():
    saved, given = (table(lambda: Level("easy")) for _ in range(2))
    saved["record"]["arguments"] |= {"<python>": "3.0", "factory": {"<literals>": ["compiled otherwise"]}}
    assert changes(saved, given) == ""
    saved["record"]["arguments"] = {}
    assert changes(saved, given) == ""

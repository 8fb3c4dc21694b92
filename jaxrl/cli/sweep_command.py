"""`jaxrl sweep`."""

import os
from collections.abc import Sequence

from jaxrl import training
from jaxrl.agents.common import registry
from jaxrl.agents.settings import config_text
from jaxrl.cli.init_flags import add_init, init_from
from jaxrl.cli.parsing import Parser
from jaxrl.cli.settings_flags import (
    add_prefill,
    config_from,
    folder_options,
    make_cpu_devices,
    parser_for,
    prefill_from,
    refuse_lacking,
)
from jaxrl.cli.train_command import add_logging, loggers_for
from jaxrl.core import validate
from jaxrl.core.types import Table
from jaxrl.storage.sweep_folder import read_setting
from jaxrl.system import cpu
from jaxrl.training.experiments.sweeps import MemberLoggers

_GRID = "Values to try, such as learning_rate=1e-4,1e-3 or 'hidden=[64,64],[256]', or a task's: task.gravity=9.8,12."
_POINT = "One combination to try, such as gamma=0.9 n_step=3. Give the flag once for each."


def main(arguments: Sequence[str]) -> int:
    make_cpu_devices(cpu.cores())
    parser = parser_for("sweep", "Train seeds x settings, and compare their final policies.", arguments)
    parser.add_argument("--seeds", default="8", metavar="N", help="How many seeds, counted from --seed. [8]")
    parser.add_argument("--grid", action="extend", nargs="+", default=[], metavar="NAME=VALUES", help=_GRID)
    parser.add_argument("--point", action="append", nargs="+", default=[], metavar="NAME=VALUE", help=_POINT)
    add_prefill(parser)
    add_init(parser, has_replay=True)
    add_logging(parser)
    given = parser.parse(arguments)
    loggers, init = member_loggers(parser, given), init_from(parser, given)
    out, seeds, prefill, options = given["out"], given.pop("seeds"), given.pop("prefill"), folder_options(given)

    kind = registry.look_up(given["algorithm"].lower()).cls
    grid = {
        name: [read_setting(kind, name, item) for item in config_text.split_list(text)]
        for name, text in entries(parser, "--grid", "VALUES", given.pop("grid")).items()
    }
    points = [
        {name: read_setting(kind, name, text) for name, text in entries(parser, "--point", "VALUE", words).items()}
        for words in given.pop("point")
    ]
    config = config_from(given, out)
    refuse_lacking(parser, config.options)
    first = config.options.pop("seed")
    seeds = range(first, first + validate.count("seeds", config_text.read("seeds", seeds)))
    options |= {"grid": grid, "points": points or None, "init": init, "loggers": loggers}
    options["prefill"] = prefill_from(prefill, config.env)
    result = training.sweep(config.agent, config.env, **config.options, seeds=seeds, **options)
    print(result)
    return int(result.diverged.all())


def member_loggers(parser: Parser, given: Table) -> MemberLoggers | None:
    """Each member logs as `jaxrl train` would with its folder as --out. Takes the flags out of `given`."""
    flags, out = dict(given), given["out"]
    if not loggers_for(parser, given):
        return None
    return lambda name: loggers_for(parser, flags | {"out": out and os.path.join(out, name)})


def entries(parser: Parser, flag: str, form: str, words: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, has_value, text = word.partition("=")
        if not has_value or (name := name.replace("-", "_")) in found:
            parser.error(f"{flag} takes each setting once, as NAME={form}, but got {word!r}")
        found[name] = text
    return found

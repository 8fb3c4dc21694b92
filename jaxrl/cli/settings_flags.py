"""The arguments that the commands which train share."""

import argparse
import contextlib
import os
from collections.abc import Sequence

import jax

from jaxrl import data, presets
from jaxrl.agents.common import registry
from jaxrl.agents.settings import config_text
from jaxrl.cli.parsing import Parser, fixed_path
from jaxrl.core.types import Table
from jaxrl.envs.registry import Env
from jaxrl.interfaces.run_options import OPTIONS
from jaxrl.presets.config import RUN_DEFAULTS, RUN_SETTINGS, settings_of

_DESCRIPTION = """Settings start from the preset for the algorithm and task, if there is one; --config overrides those,
and flags override both. Write a schedule as 'linear(start=1e-3, end=0)', and turn an optional setting off with none."""
_TASK = ("task", "A name from jaxrl list, a Gymnasium id, a task of --backend, or your own, as file.py:Class.")


def config_from(given: Table, out: str | None) -> presets.Config:
    """Take the command's own arguments out of `given` first."""
    algorithm, task, file = (given.pop(name) for name in ("algorithm", "task", "config"))
    return presets.load(algorithm, task, file=file, overrides=overrides_in(given, out))


def overrides_in(given: Table, out: str | None) -> Table:
    lists = {name: ",".join(word.strip(",") for word in given[name]) for name in given if isinstance(given[name], list)}
    return ({"checkpoint_every": None} if out is None else {}) | given | lists  # A saved run's settings may have one.


def refuse_lacking(parser: Parser, options: Table) -> None:
    """Refuse what a config file has set, but the command lacks."""
    for name in options.keys() & _lacking(parser.prog.removeprefix("jaxrl ")):
        commands = " and ".join(function.replace("_", "-") for function in OPTIONS[name].functions)
        parser.error(f"{name} is a setting of jaxrl {commands} only")


def _lacking(command: str) -> set[str]:
    """The seeds of several runs are counted from --seed."""
    return {name for name, each in OPTIONS.items() if command.replace("-", "_") not in each.functions} - {"seed"}


def add_folder_flags(parser: Parser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=fixed_path, help="A folder to save in. The same command again resumes from it."
    )
    parser.add_argument("--accept-changes", action="store_true", help="Resume although your own code has changed.")
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, default=True, help="Show a bar.")


def folder_options(given: Table) -> Table:
    """Takes the flags of `add_folder_flags` out of `given`."""
    return {name: given.pop(name) for name in ("out", "accept_changes", "progress")}


def add_prefill(parser: Parser) -> None:
    text = "Recorded episodes to start an off-policy agent's replay with."
    parser.add_argument("--prefill", metavar="DATA", type=fixed_path, help=text)


def prefill_from(path: str | None, env: Env) -> data.Dataset | None:
    return None if path is None else data.load(path, max_episode_steps=env._time_limit())


def make_cpu_devices(count: int) -> None:
    """Unless the user has chosen a number, or JAX has started already."""
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def parser_for(command: str, summary: str, arguments: Sequence[str], *, source: tuple[str, str] = _TASK) -> Parser:
    """The flags depend on the algorithm, which is the first argument."""
    parser = Parser(
        prog=f"jaxrl {command}",
        usage=f"%(prog)s ALGORITHM {source[0].upper()} [flags]",
        description=f"{summary} {_DESCRIPTION}",
    )
    parser.add_argument(
        "algorithm", help=f"One of {', '.join(registry.known_names())}. Name one before --help to see its flags."
    )
    parser.add_argument(source[0], help=source[1])
    parser.add_argument("--config", metavar="FILE", help="A TOML or JSON file of settings.")
    add_folder_flags(parser)

    known, defaults = RUN_SETTINGS, dict(RUN_DEFAULTS)
    if arguments and arguments[0] not in ("-h", "--help"):
        if arguments[0].startswith("-"):
            parser.error("the algorithm comes first, before any flag")
        known = settings_of(arguments[0].lower())
        defaults |= vars(registry.look_up(arguments[0].lower()).make())

    group = parser.add_argument_group("settings, with their defaults where there is no preset")
    for name, setting in known.items():
        if name in config_text.PYTHON_ONLY or name in _lacking(command):
            continue
        flag, text = name.replace("_", "-"), f"{setting.help} [{config_text.write(defaults[name])}]".replace("%", "%%")
        if isinstance(defaults[name], bool):
            group.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=text)
        else:
            many = "+" if isinstance(defaults[name], tuple) or name == "info_keys" else None
            group.add_argument(f"--{flag}", metavar="X", nargs=many, default=argparse.SUPPRESS, help=text)
    return parser

"""`jaxrl train`."""

import argparse
import math
import sys
import time
from collections.abc import Sequence

from jaxrl import presets, training
from jaxrl.agents import ALGORITHMS
from jaxrl.cli.parsing import Parser, UsageError
from jaxrl.presets import values
from jaxrl.presets.config import RUN_DEFAULTS, RUN_SETTINGS, settings_of

_DESCRIPTION = """Train an agent, then evaluate its greedy policy. Settings start from the preset for the algorithm
and task, if there is one; --config overrides those, and flags override both. Write a schedule as
'linear(start=1e-3, end=0)', and turn an optional setting off with none."""
_LISTS = ("hidden", "critic_only")


def main(arguments: Sequence[str]) -> int:
    began = time.perf_counter()
    try:
        given = _parser(arguments).parse(arguments)
        algorithm, task, file, progress = (given.pop(name) for name in ("algorithm", "task", "config", "progress"))
        given |= {name: ",".join(word.strip(",") for word in given[name]) for name in _LISTS if name in given}
        config = presets.load(algorithm, task, file=file, overrides=given)
        # Settings that do not fit each other are found while the loop is traced, so this belongs here too.
        result = training.train(
            config.agent, config.env, **config.options, progress=progress, callbacks=[_print_evaluation]
        )
    except (TypeError, ValueError, ModuleNotFoundError) as error:
        raise UsageError(error) from None
    except training.TrainingError as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 1

    episodes, seed = config.options["eval_episodes"], config.options["seed"]
    score = training.evaluate(result.policy, config.env, episodes=episodes, seed=seed)
    print(
        f"{type(config.agent).__name__} on {task}: mean return {score.mean_return:.1f} over {episodes} episodes, "
        f"after {result.steps:,} steps and {time.perf_counter() - began:.0f} s."
    )
    return 0


def _print_evaluation(report: training.Report) -> None:
    if not math.isnan(score := report.metrics.get("eval_return", math.nan)):
        print(f"step {report.step:,}: evaluation return {score:.1f}", flush=True)


def _parser(arguments: Sequence[str]) -> Parser:
    """The flags depend on the algorithm, which is the first argument."""
    parser = Parser(prog="jaxrl train", usage="jaxrl train ALGORITHM TASK [flags]", description=_DESCRIPTION)
    parser.add_argument("algorithm", help=f"One of {', '.join(ALGORITHMS)}. Name one before --help to see its flags.")
    parser.add_argument("task", help="A name from jaxrl list, a Gymnasium id, or a task of --backend.")
    parser.add_argument("--config", metavar="FILE", help="A TOML or JSON file of settings.")
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, default=True, help="Show a bar.")

    known, defaults = RUN_SETTINGS, dict(RUN_DEFAULTS)
    if arguments and arguments[0] not in ("-h", "--help"):
        if arguments[0].startswith("-"):
            parser.error("the algorithm comes first, before any flag")
        known = settings_of(arguments[0].lower())
        defaults |= vars(ALGORITHMS[arguments[0].lower()]())

    group = parser.add_argument_group("settings, with their defaults where there is no preset")
    for name, setting in known.items():
        if name in values.PYTHON_ONLY:
            continue
        flag, text = name.replace("_", "-"), f"{setting.help} [{values.write(defaults[name])}]"
        if isinstance(defaults[name], bool):
            group.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=text)
        else:
            many = "+" if name in _LISTS else None
            group.add_argument(f"--{flag}", metavar="X", nargs=many, default=argparse.SUPPRESS, help=text)
    return parser

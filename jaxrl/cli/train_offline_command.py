"""`jaxrl train-offline`."""

import argparse
import math
from collections.abc import Sequence

from jaxrl import training
from jaxrl.agents.common import registry
from jaxrl.cli import data_flags, evaluating
from jaxrl.cli.init_flags import add_init, init_from
from jaxrl.cli.parsing import fixed_path
from jaxrl.cli.settings_flags import folder_options, overrides_in, parser_for, refuse_lacking
from jaxrl.cli.train_command import EARLIER, add_logging, loggers_for, print_evaluation
from jaxrl.envs.registry import make_with
from jaxrl.messages.names import printable
from jaxrl.presets.config import ENV_SETTINGS, chosen_settings, taken_options

_SUMMARY = "Train bc, marwil or an off-policy agent on recorded episodes. --steps counts gradient steps."


def main(arguments: Sequence[str]) -> int:
    parser = parser_for(
        "train-offline", _SUMMARY, arguments, source=("data", "A file, a folder or a glob, of episodes or of tables.")
    )
    parser.add_argument("--task", help="An environment for the spaces, and to evaluate in. [evaluate on the data]")
    parser.add_argument("--validation", default="0.1", metavar="X", help="A share to hold out, or other data. [0.1]")
    data_flags.add_data_flags(parser)
    add_init(parser, has_replay=False)
    add_logging(parser)
    given = parser.parse(arguments)
    loggers, init = loggers_for(parser, given), init_from(parser, given)
    algorithm, file, path, task, held = map(given.pop, ("algorithm", "config", "data", "task", "validation"))
    of_data = argparse.Namespace(**{name: given.pop(name) for name in data_flags.NAMES})
    out, of_folder = given["out"], folder_options(given)

    # With no task's name there is no preset: those are tuned for learning online.
    chosen = chosen_settings(algorithm.lower(), "", file=file, overrides=overrides_in(given, out))
    options = taken_options(chosen)
    refuse_lacking(parser, options)
    of_env = {name: options.pop(name) for name in ENV_SETTINGS}
    path, held_path = fixed_path(path), fixed_path(held)
    env = task and make_with(task, of_env.pop("task_settings") or {}, **of_env)
    limit = of_env["max_episode_steps"] or (env and env._time_limit())
    read = data_flags.data_reader(parser, of_data, env, limit)
    try:
        validation = None if held.lower() == "none" else float(held)
    except ValueError:
        validation = read(held_path)  # type: ignore[assignment]

    agent, episodes = registry.look_up(algorithm.lower()).make(**chosen), read(path)
    options |= of_folder | {"callbacks": [print_evaluation, _print_estimate], "loggers": loggers}
    result = training.train_offline(agent, episodes, validation=validation, env=env, init=init, **options)
    found = [f"{printable(name)} {column[-1]:.4g}" for name, column in result.history.items() if "loss" in name]
    score, better = evaluating.final_score(result, options)
    found += [score] if score else []
    effort = f"{result.steps:,} steps{'' if result.new_steps else EARLIER}"
    print(f"{type(agent).__name__} on {episodes}, after {effort}: {', '.join(found)}.", *better, sep="\n")
    return 0


def _print_estimate(report: training.Report) -> None:
    row = report.metrics
    if not math.isnan(unsupported := row.get("eval_unsupported", math.nan)):
        estimate = "estimated value {eval_value:.4g} ({eval_value_low:.4g} to {eval_value_high:.4g})".format_map(row)
        estimate = "no estimate" if math.isnan(row["eval_value"]) else estimate
        context = f"the logged behaviour has {row['eval_behavior_value']:.4g}; {unsupported:.0%} unsupported"
        print(f"step {report.step:,}: {estimate}; {context}", flush=True)

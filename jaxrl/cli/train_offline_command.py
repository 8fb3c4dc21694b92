"""`jaxrl train-offline`."""

from collections.abc import Sequence

from jaxrl import data, training
from jaxrl.agents.common import config_text, registry
from jaxrl.cli import evaluating
from jaxrl.cli.init_flags import add_init, init_from
from jaxrl.cli.parsing import fixed_path
from jaxrl.cli.settings_flags import folder_options, overrides_in, parser_for, refuse_lacking
from jaxrl.cli.train_command import EARLIER, add_logging, loggers_for, print_evaluation
from jaxrl.core.names import printable
from jaxrl.envs.evaluation_checks import time_limit
from jaxrl.envs.registry import make_with
from jaxrl.presets.config import ENV_SETTINGS, chosen_settings, taken_options

_SUMMARY = "Train bc, marwil or an off-policy agent on recorded episodes. --steps counts gradient steps."


def main(arguments: Sequence[str]) -> int:
    parser = parser_for(
        "train-offline", _SUMMARY, arguments, source=("data", "A file, a folder or a glob of episodes.")
    )
    parser.add_argument("--task", help="An environment for the spaces, and to evaluate in.")
    parser.add_argument("--validation", default="0.1", metavar="X", help="A share to hold out, or other data. [0.1]")
    parser.add_argument("--policy-id", metavar="NAME", help="Of multi-agent RLlib batches, the one policy to read.")
    parser.add_argument(
        "--max-bytes", default=str(data.files.MAX_BYTES), metavar="N", help="The most that files may expand to."
    )
    add_init(parser, has_replay=False)
    add_logging(parser)
    given = parser.parse(arguments)
    loggers, init = loggers_for(parser, given), init_from(parser, given)
    own = ("algorithm", "config", "data", "task", "validation", "policy_id", "max_bytes")
    algorithm, file, path, task, held, policy_id, max_bytes = (given.pop(name) for name in own)
    out, of_folder = given["out"], folder_options(given)

    # With no task's name there is no preset: those are tuned for learning online.
    chosen = chosen_settings(algorithm.lower(), "", file=file, overrides=overrides_in(given, out))
    options = taken_options(chosen)
    refuse_lacking(parser, options)
    of_env = {name: options.pop(name) for name in ENV_SETTINGS}
    path, held_path = fixed_path(path), fixed_path(held)
    env = task and make_with(task, of_env.pop("task_settings") or {}, **of_env)
    limit = of_env["max_episode_steps"] or (env and time_limit(env))
    reading = {
        "max_episode_steps": limit,
        "policy_id": policy_id,
        "max_bytes": config_text.read("max_bytes", max_bytes),
    }
    try:
        validation = None if held.lower() == "none" else float(held)
    except ValueError:
        validation = data.load(held_path, **reading)  # type: ignore[assignment]

    agent, episodes = registry.look_up(algorithm.lower()).make(**chosen), data.load(path, **reading)
    options |= of_folder | {"callbacks": [print_evaluation], "loggers": loggers}
    result = training.train_offline(agent, episodes, validation=validation, env=env, init=init, **options)
    found = [f"{printable(name)} {column[-1]:.4g}" for name, column in result.history.items() if "loss" in name]
    score, better = evaluating.final_score(result, options)
    found += [score] if score else []
    effort = f"{result.steps:,} steps{'' if result.new_steps else EARLIER}"
    print(f"{type(agent).__name__} on {episodes}, after {effort}: {', '.join(found)}.", *better, sep="\n")
    return 0

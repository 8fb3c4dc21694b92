"""`jaxrl train`."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

from jaxrl import data, training
from jaxrl.cli.parsing import Parser
from jaxrl.cli.settings_flags import config_from, parser_for
from jaxrl.training.saving.files import TENSORBOARD


def main(arguments: Sequence[str]) -> int:
    began = time.perf_counter()
    parser = parser_for("train", "Train an agent, then evaluate its greedy policy.", arguments)
    parser.add_argument(
        "--prefill", metavar="DATA", help="Recorded episodes to start an off-policy agent's replay with."
    )
    add_logging(parser)
    given = parser.parse(arguments)
    loggers = loggers_for(parser, given)
    task, (out, progress, prefill) = given["task"], (given.pop(name) for name in ("out", "progress", "prefill"))
    config = config_from(given, out)
    result = training.train(
        config.agent,
        config.env,
        **config.options,
        prefill=prefill and data.load(prefill, max_episode_steps=getattr(config.env, "max_episode_steps", None)),
        out=out,
        progress=progress,
        callbacks=[print_evaluation],
        loggers=loggers,
    )

    episodes, seed = config.options["eval_episodes"], config.options["seed"]
    score = training.evaluate(result.policy, config.env, episodes=episodes, seed=seed)
    print(
        f"{type(config.agent).__name__} on {task}: mean return {score.mean_return:.1f} over {episodes} episodes, "
        f"after {result.steps:,} steps and {time.perf_counter() - began:.0f} s."
    )
    return 0


def add_logging(parser: Parser) -> None:
    parser.add_argument("--tensorboard", action="store_true", help="Write event files into the --out folder.")


def loggers_for(parser: Parser, given: dict[str, Any]) -> list[training.Logger]:
    """Takes the flag out of `given`."""
    if not given.pop("tensorboard"):
        return []
    if given["out"] is None:
        parser.error("--tensorboard needs --out")
    return [training.TensorBoard(os.path.join(given["out"], TENSORBOARD))]


def print_evaluation(report: training.Report) -> None:
    if not math.isnan(score := report.metrics.get("eval_return", math.nan)):
        print(f"step {report.step:,}: evaluation return {score:.1f}", flush=True)

"""`jaxrl train`."""

import math
import os
import time
from collections.abc import Sequence

from jaxrl import training
from jaxrl.cli.settings_flags import config_from, parser_for
from jaxrl.training.saving.files import TENSORBOARD


def main(arguments: Sequence[str]) -> int:
    began = time.perf_counter()
    parser = parser_for("train", "Train an agent, then evaluate its greedy policy.", arguments)
    parser.add_argument("--tensorboard", action="store_true", help="Write event files into the --out folder.")
    given = parser.parse(arguments)
    task, (out, progress, tensorboard) = given["task"], (given.pop(name) for name in ("out", "progress", "tensorboard"))
    if tensorboard and out is None:
        parser.error("--tensorboard needs --out")
    loggers = [training.TensorBoard(os.path.join(out, TENSORBOARD))] if tensorboard else []
    config = config_from(given, out)
    result = training.train(
        config.agent,
        config.env,
        **config.options,
        out=out,
        progress=progress,
        callbacks=[_print_evaluation],
        loggers=loggers,
    )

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

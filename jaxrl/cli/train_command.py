"""`jaxrl train`."""

import math
import os
import re
import time
from collections.abc import Sequence

import jax

from jaxrl import training
from jaxrl.cli import evaluating
from jaxrl.cli.init_flags import add_init, init_from
from jaxrl.cli.parsing import Parser
from jaxrl.cli.settings_flags import (
    add_prefill,
    config_from,
    folder_options,
    make_cpu_devices,
    parser_for,
    prefill_from,
)
from jaxrl.core.types import Table
from jaxrl.messages.names import printable
from jaxrl.presets.config import chosen_settings
from jaxrl.storage.files import TENSORBOARD

EARLIER = " of an earlier run; nothing was trained"
_DISTRIBUTED = (
    "Be one process of several: auto on SLURM or a TPU pod, or else HOST:PORT,PROCESSES,INDEX. Where processes share a "
    "machine, add the numbers of this one's GPUs, as in ...,INDEX,2,3."
)


def main(arguments: Sequence[str]) -> int:
    began = time.perf_counter()
    parser = parser_for("train", "Train an agent, then evaluate its greedy policy.", arguments)
    add_prefill(parser)
    parser.add_argument("--distributed", metavar="X", help=_DISTRIBUTED)
    add_init(parser, has_replay=True)
    add_logging(parser)
    given = parser.parse(arguments)
    loggers, init = loggers_for(parser, given), init_from(parser, given)
    task, out, prefill, options = given["task"], given["out"], given.pop("prefill"), folder_options(given)
    _set_devices_up(parser, given)
    config = config_from(given, out)
    result = training.train(
        config.agent,
        config.env,
        **config.options,
        init=init,
        prefill=prefill_from(prefill, config.env),
        **options,
        callbacks=[print_evaluation] if config.options["eval_every"] else [],
        loggers=loggers,
    )

    if jax.process_index():
        return 0
    score, better = evaluating.final_score(result, config.options | options)
    effort = f"{result.steps:,} steps" + (f" and {time.perf_counter() - began:.0f} s" if result.new_steps else EARLIER)
    print(
        f"{type(config.agent).__name__} on {printable(task)}: {f'{score}, ' if score else ''}after {effort}.",
        *better,
        sep="\n",
    )
    return 0


def _set_devices_up(parser: Parser, given: Table) -> None:
    """This must come before the environment is made, which starts JAX."""
    if (where := given.pop("distributed")) is None:
        own = {name: value for name, value in given.items() if name == "devices"} | {"wrappers": ()}
        if count := chosen_settings(given["algorithm"].lower(), given["task"], file=given["config"], overrides=own)[
            "devices"
        ]:
            make_cpu_devices(count)
        return
    if where == "auto":
        jax.distributed.initialize()
    elif (parts := re.fullmatch(r"([^,]+:\d+),(\d+),(\d+)((?:,\d+)*)", where)) and int(parts[3]) < int(parts[2]):
        options: Table = {"cluster_detection_method": "deactivate", "coordinator_bind_address": parts[1]}
        own_devices = [int(number) for number in parts[4].split(",")[1:]] or None
        jax.distributed.initialize(parts[1], int(parts[2]), int(parts[3]), own_devices, **options)
    else:
        parser.error(f"--distributed takes auto, or HOST:PORT,PROCESSES,INDEX with INDEX from 0, but got {where!r}")
    given.setdefault("devices", jax.device_count())


def add_logging(parser: Parser) -> None:
    parser.add_argument("--tensorboard", action="store_true", help="Write event files into the --out folder.")
    parser.add_argument("--wandb", action="store_true", help="Log to Weights & Biases; WANDB_PROJECT says where.")
    parser.add_argument("--mlflow", action="store_true", help="Log to MLflow; MLFLOW_TRACKING_URI says where.")


def loggers_for(parser: Parser, given: Table) -> list[training.Logger]:
    """Takes the flags out of `given`."""
    loggers: list[training.Logger] = []
    if given.pop("tensorboard"):
        if given["out"] is None:
            parser.error("--tensorboard needs --out")
        loggers.append(training.TensorBoard(os.path.join(given["out"], TENSORBOARD)))
    if given.pop("wandb"):
        loggers.append(training.WeightsAndBiases(given["out"]))
    if given.pop("mlflow"):
        loggers.append(training.MLflow(given["out"]))
    return loggers


def print_evaluation(report: training.Report) -> None:
    if not math.isnan(score := report.metrics.get("eval_return", math.nan)):
        rate = report.metrics.get("eval_success_rate", math.nan)
        success = "" if math.isnan(rate) else f", success rate {rate:.0%}"
        print(f"step {report.step:,}: evaluation return {score:.1f}{success}", flush=True)

"""`jaxrl export`."""

import os
from collections.abc import Sequence

from jaxrl import training
from jaxrl.cli.parsing import Parser
from jaxrl.messages.names import printable


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="jaxrl export", description="Write a saved run's greedy policy as an ONNX or a jax.export file."
    )
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--out", metavar="FILE", help="Ending in .onnx for ONNX, or in .jax for JAX's format. [DIR/policy.jax]"
    )
    parser.add_argument("--best", action="store_true", help="Take the policy that did best in evaluation.")
    given = parser.parse(arguments)
    out = given["out"] or os.path.join(given["folder"], "policy.jax")
    training.export(training.load_policy(given["folder"], best=given["best"]), out)
    print(f"Wrote {printable(out)}.")
    return 0

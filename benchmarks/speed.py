"""Time jaxrl beside rejax, and exit with 1 if a workload misses its required ratio or does not learn.

Each library has its own process, and the two take turns. A first run of each compiles and is timed apart.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from workloads import WORKLOADS


@contextlib.contextmanager
def contestant(python, library, workload):
    command = [python, str(Path(__file__).with_name("contestant.py")), library, workload]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def train(seed):
            print(seed, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                sys.exit(f"{library} failed on {workload}.")
            return json.loads(line)

        yield train


def measure(name, peer_python, pairs):
    """Print the workload's row, and say whether it meets what is required."""
    workload = WORKLOADS[name]
    with contestant(sys.executable, "jaxrl", name) as ours, contestant(peer_python, "rejax", name) as theirs:
        first, *timed = [(ours(seed), theirs(seed)) for seed in range(pairs + 1)]
    if len({(run["jax"], run["device"]) for run in first}) != 1:
        sys.exit(f"the two libraries must use the same JAX and device, but report {first}.")

    ratios = [peer["seconds"] / own["seconds"] for own, peer in timed]
    sides = list(zip(*timed, strict=True))
    seconds = [median(run["seconds"] for run in side) for side in sides]
    returns = [median(run["return"] for run in side) for side in sides]
    cells = [
        name,
        " / ".join(f"{workload['steps'] / s:,.0f}" for s in seconds),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{workload['required_ratio']}",
        " / ".join(f"{value:.0f}" for value in returns),
        " / ".join(f"{run['seconds'] - s:.1f}" for run, s in zip(first, seconds, strict=True)),
        f"jax {first[0]['jax']}, {first[0]['device']}, {os.cpu_count()} cores",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)
    return median(ratios) >= workload["required_ratio"] and returns[0] >= workload["required_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment that has rejax")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()

    print("Pairs of figures are jaxrl / rejax.\n")
    print("| Workload | Steps/s | Ratio (range) | Required | Return | Compiling, s | On |\n" + "|---" * 7 + "|")
    missed = [name for name in arguments.workloads if not measure(name, arguments.peer_python, arguments.pairs)]
    if missed:
        sys.exit(f"Below the required ratio or return: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

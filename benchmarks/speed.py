"""Time jaxrl's steps beside those of its peers.

Each contestant has its own process, and they take turns. A first run of each compiles, and is timed apart.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from processes import Contestant, runs_of
from workloads import WORKLOADS

HEADER = ("Workload", "Steps/s", "Beside", "Ratio", "Score", "Compiling, s", "Peak, MB")


def contestants_for(name, pythons, *, is_cpu):
    workload = WORKLOADS[name]
    found = {"jaxrl": Contestant(sys.executable, "jaxrl")}
    found |= {peer: Contestant(pythons[peer], peer) for peer in workload["peers"]}
    if is_cpu and "is_small" in workload:
        one_thread = {"PJRT_NPROC": "1"}
        found |= {
            f"{peer}, one thread": Contestant(pythons[peer], peer, False, one_thread) for peer in workload["peers"]
        }
    if beside := workload.get("beside"):
        found[beside["name"]] = Contestant(sys.executable, "jaxrl", True, beside.get("variables", {}))
    return found


def lacking(name, pythons):
    """The peers and the backend that the workload needs, and that are not at hand."""
    workload = WORKLOADS[name]
    peers = [peer for peer in workload["peers"] if not pythons[peer]]
    backend = workload.get("backend")
    return [*peers, backend] if backend and not find_spec(backend) else peers


def race(name, contestants, rounds, *, alone):
    """Each contestant's first run and timed runs. A peer that is far behind another in the first round drops out."""
    going = {label: runs_of(each, name, rounds, alone=alone) for label, each in contestants.items()}
    runs = {label: [] for label in going}
    for turn in range(rounds + 1):
        for label, each in going.items():
            runs[label].append(next(each))
        peers = {label: runs[label][-1]["seconds"] for label in going if label != "jaxrl"}
        for label, seconds in peers.items():
            if turn == 1 and seconds > 1.3 * min(peers.values()):
                going.pop(label).close()
                del runs[label]
    for each in going.values():
        each.close()
    if len({each[0]["jax"] for each in runs.values()}) != 1:
        sys.exit(f"all libraries must use the same JAX, but report {[each[0] for each in runs.values()]}.")
    return runs


def measure(name, contestants, rounds, *, alone):
    """Print the workload's row."""
    workload, runs = WORKLOADS[name], race(name, contestants, rounds, alone=alone)

    def typical(label, quantity):
        return median(run[quantity] for run in runs[label][1:])

    def of_each(cell):
        return " / ".join(cell(label) for label in ("jaxrl", peer) if label)

    peer = min(runs.keys() - {"jaxrl"}, key=lambda label: typical(label, "seconds"), default="")
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(runs["jaxrl"][1:], runs[peer or "jaxrl"][1:], strict=True)]
    steps, is_cold = workload["steps"] * workload.get("seeds", 1) * workload.get("copies", 1), "is_cold" in workload
    row(
        name,
        of_each(lambda x: f"{typical(x, 'seconds'):.1f} s" if is_cold else f"{steps / typical(x, 'seconds'):,.0f}"),
        peer and peer.replace(contestants[peer].library, runs[peer][0]["peer"]),
        peer and f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        "" if runs["jaxrl"][0]["score"] is None else of_each(lambda x: f"{typical(x, 'score'):.3g}"),
        "" if is_cold else of_each(lambda x: f"{max(runs[x][0]['seconds'] - typical(x, 'seconds'), 0):.1f}"),
        of_each(lambda x: f"{runs[x][-1]['peak'] / 1e6:,.0f}"),
    )


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def machine():
    """JAX's platform, and a description. Another process asks, since this one must not hold an accelerator."""
    ask = (
        "import jax; d = jax.devices(); print(d[0].platform, f'jax {jax.__version__} on {len(d)} x {d[0].device_kind}')"
    )
    kind, devices = subprocess.check_output([sys.executable, "-c", ask], text=True).strip().split(" ", 1)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.processor()
    return kind, f"Python {platform.python_version()}, {devices}; {os.cpu_count()} cores of {cpu}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-peers", required=True, help="the Python of an environment with jax-peers.txt")
    parser.add_argument(
        "--python-peers", help="the same for python-peers.txt; without it, their workloads are left out"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--alone", action="store_true", help="one process at a time, as on a TPU")
    given = parser.parse_args()
    pythons = dict.fromkeys(("rejax", "flashbax"), given.jax_peers)
    pythons |= dict.fromkeys(("sb3", "sbx"), given.python_peers)

    kind, description = machine()
    names = given.only or list(WORKLOADS)
    left_out = {name: f"{name} needs {' and '.join(needs)}" for name in names if (needs := lacking(name, pythons))}
    if left_out and given.only:
        parser.error("; ".join(left_out.values()))
    if left_out:
        print(f"Left out: {'; '.join(left_out.values())}.\n")
    names = [name for name in names if name not in left_out]
    subprocess.run([sys.executable, "-m", "jaxrl", "info"], check=True)
    print(f"{description} Figures are jaxrl's / those of what runs beside it.\n")
    row(*HEADER)
    print("|---" * len(HEADER) + "|")
    for name in names:
        contestants = contestants_for(name, pythons, is_cpu=kind == "cpu")
        measure(name, contestants, given.rounds, alone=given.alone or kind == "tpu")


if __name__ == "__main__":
    main()

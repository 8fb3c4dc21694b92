"""Time jaxrl beside its release and its peers. Exit with 1 if a workload is too slow, or does not learn.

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

import arithmetic
from processes import Contestant, runs_of
from workloads import WORKLOADS

HEADER = (
    "Workload",
    "Steps/s",
    "Over the release",
    "Without `configure_cpu`",
    "Peer",
    "Over the peer",
    "Of the limit",
    "Score",
    "Compiling, s",
    "Peak, MB",
)


def contestants_for(name, pythons, release, *, is_cpu):
    """By label. Where jaxrl calls `configure_cpu`, it also runs without, and so does each peer, both ways."""
    workload = WORKLOADS[name]
    configures = is_cpu and "configures_cpu" in workload
    found = {"jaxrl": Contestant(sys.executable, "jaxrl", configures_cpu=configures)}
    found["release"] = Contestant(sys.executable, "jaxrl", path=release)
    found |= {peer: Contestant(pythons[peer], peer) for peer in workload["peers"]}
    if configures:
        found["unconfigured"] = Contestant(sys.executable, "jaxrl")
        found |= {f"{peer}, one thread": Contestant(pythons[peer], peer, True) for peer in workload["peers"]}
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
        peers = {label: runs[label][-1]["seconds"] for label in going if contestants[label].library != "jaxrl"}
        for label, seconds in peers.items():
            if turn == 1 and seconds > 1.3 * min(peers.values()):
                going.pop(label).close()
                del runs[label]
    for each in going.values():
        each.close()
    if len({each[0]["jax"] for each in runs.values()}) != 1:
        sys.exit(f"all libraries must use the same JAX, but report {[each[0] for each in runs.values()]}.")
    return runs


def measure(name, contestants, rounds, limit, *, alone):
    """Print the workload's row, and say whether it meets what is required."""
    workload, runs = WORKLOADS[name], race(name, contestants, rounds, alone=alone)

    def typical(label, quantity):
        return median(run[quantity] for run in runs[label][1:])

    def ratios(ours, theirs):
        return [b["seconds"] / a["seconds"] for a, b in zip(runs[ours][1:], runs[theirs][1:], strict=True)]

    def spread(ours, theirs):
        each = ratios(ours, theirs) if ours in runs and theirs else None
        return f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" if each else ""

    def of_each(cell):
        return " / ".join(cell(label) for label in ("jaxrl", "release", peer) if label)

    peers = [label for label in runs if contestants[label].library != "jaxrl"]
    peer = min(peers, key=lambda label: typical(label, "seconds"), default=None)
    steps = workload["steps"] * workload.get("seeds", 1) * workload.get("copies", 1)
    is_cold, least = "is_cold" in workload, workload["least_score"]
    row(
        name,
        of_each(lambda x: f"{typical(x, 'seconds'):.1f} s" if is_cold else f"{steps / typical(x, 'seconds'):,.0f}"),
        spread("jaxrl", "release"),
        spread("unconfigured", "release"),
        peer.replace(library := contestants[peer].library, f"{library} {runs[peer][0]['version']}") if peer else "",
        spread("jaxrl", peer),
        f"{work * steps / typical('jaxrl', 'seconds') / limit:.0%}" if (work := arithmetic.per_step(workload)) else "",
        "" if least is None else of_each(lambda x: f"{typical(x, 'score'):.{2 if abs(least) < 10 else 0}f}"),
        "" if is_cold else of_each(lambda x: f"{max(runs[x][0]['seconds'] - typical(x, 'seconds'), 0):.1f}"),
        of_each(lambda x: f"{runs[x][-1]['peak'] / 1e6:,.0f}"),
    )
    required = {("jaxrl", "release"): workload["over_release"], ("unconfigured", "release"): 1}
    required["jaxrl", peer] = workload.get("over_peer", 1)
    is_fast = workload["over_release"] is None or all(
        median(ratios(*pair)) >= ratio for pair, ratio in required.items() if set(pair) <= runs.keys()
    )
    return is_fast and (least is None or typical("jaxrl", "score") >= least)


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
    parser.add_argument("--release", required=True, help="a folder that holds the release's jaxrl package")
    parser.add_argument("--rounds", "--pairs", type=int, default=5)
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
    limit = arithmetic.limit()
    subprocess.run([sys.executable, "-m", "jaxrl", "info"], check=True)
    print(f"{description} The limit is {limit / 1e9:,.0f} GFLOP/s. Figures are jaxrl / release / peer.\n")
    row(*HEADER)
    print("|---" * len(HEADER) + "|")
    missed = []
    for name in names:
        contestants = contestants_for(name, pythons, given.release, is_cpu=kind == "cpu")
        if not measure(name, contestants, given.rounds, limit, alone=given.alone or kind == "tpu"):
            missed.append(name)
    if missed:
        sys.exit(f"Below the required ratio or score: {', '.join(missed)}.")


if __name__ == "__main__":
    main()

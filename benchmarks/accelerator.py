"""Time jaxrl beside plain JAX loops on JAX's default device. It needs nothing but jaxrl's own dependencies.

The two take turns in one process. A first run of each compiles, and is timed apart.
"""

import argparse
import importlib
import time
from statistics import median

import jax
from contestants import with_jaxrl
from workloads import ACCELERATOR, SMALL


def race(workload, rounds):
    """For jaxrl and then the plain loop: the seconds of each run, and the last run's score."""
    plain = importlib.import_module(f"contestants.plain.{workload['algorithm']}")
    contestants = with_jaxrl.prepare("jaxrl", workload), plain.prepare(workload)
    seconds, scores = ([], []), []
    for seed in range(rounds + 1):
        for (run, score), times in zip(contestants, seconds, strict=True):
            start = time.perf_counter()
            trained = run(seed)
            times.append(time.perf_counter() - start)
            if seed == rounds:
                scores.append(float(score(trained)))
    return seconds, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that take seconds on a CPU, and learn nothing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ACCELERATOR, default=list(ACCELERATOR))
    given = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}. Figures are jaxrl / plain JAX.\n")
    print("| Workload | Steps/s | Over plain JAX | Score | Compiling, s |\n|---|---|---|---|---|")
    for name in given.only:
        workload = ACCELERATOR[name] | (SMALL[name] if given.small else {})
        seconds, scores = race(workload, given.rounds)
        steps = workload["steps"] * workload.get("seeds", 1)
        ratios = [theirs / ours for ours, theirs in zip(*seconds, strict=True)][1:]
        cells = (
            name,
            " / ".join(f"{steps / median(times[1:]):,.0f}" for times in seconds),
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            " / ".join(f"{score:.3g}" for score in scores),
            " / ".join(f"{max(times[0] - median(times[1:]), 0):.1f}" for times in seconds),
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""One library on one workload: reads a seed per line, runs, and answers with two lines of JSON.

The first comes as soon as the run has ended, and the second after scoring it. `speed.py` starts this, in the library's
own virtual environment.
"""

import importlib
import json
import os
import resource
import sys
import time
from importlib.metadata import version

from workloads import WORKLOADS

PACKAGES = {"sb3": "stable-baselines3", "sbx": "sbx-rl"}


def main(library, name, *flags):
    workload = WORKLOADS[name] | (WORKLOADS[name]["beside"] if "--beside" in flags else {})
    if library == "jaxrl" and "seeds" in workload:  # As `jaxrl sweep` does.
        os.environ["JAX_NUM_CPU_DEVICES"] = str(os.cpu_count())
    run, score = importlib.import_module(f"contestants.with_{library.replace('sbx', 'sb3')}").prepare(library, workload)
    for line in sys.stdin:
        began = time.perf_counter()
        trained = run(int(line))
        seconds = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "peak": peak}), flush=True)
        scored = None if "is_cold" in workload or "is_short" in workload else float(score(trained))
        package = "sb3-contrib" if library == "sb3" and "settings" in workload else PACKAGES.get(library, library)
        print(json.dumps({"score": scored, "peer": f"{package} {version(package)}", "jax": version("jax")}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

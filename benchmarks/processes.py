"""Running a contestant in a process of its own."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import WORKLOADS


@dataclasses.dataclass(frozen=True)
class Contestant:
    """With `is_beside`, it runs the workload's variant. `variables` are set in its environment."""

    python: str
    library: str
    is_beside: bool = False
    variables: dict[str, str] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def process_of(contestant, name, environment):
    """A function from a seed to the report of a run. `wall` counts from the start of the process."""
    command = [contestant.python, str(Path(__file__).with_name("contestant.py")), contestant.library, name]
    command += ["--beside"] if contestant.is_beside else []
    # Without this, the first process would take most of a GPU's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | contestant.variables | environment
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
        ) as process,
    ):

        def answer():
            for line in process.stdout:
                if line.startswith("{"):  # Libraries print too.
                    return json.loads(line)
            errors.seek(0)
            sys.exit(f"{errors.read()}\n{contestant.library} failed on {name}.")

        def run(seed):
            print(seed, file=process.stdin, flush=True)
            return answer() | {"wall": time.perf_counter() - began} | answer()

        yield run


@contextlib.contextmanager
def copies_of(contestant, name, environment):
    """The same for all of a workload's processes at once. The report is the slowest one's."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        count = WORKLOADS[name].get("copies", 1)
        copies = [stack.enter_context(process_of(contestant, name, environment)) for _ in range(count)]
        yield lambda seed: max(pool.map(lambda run: run(seed), copies), key=lambda report: report["seconds"])


def runs_of(contestant, name, rounds, *, alone):
    """The first run, and then the timed ones. With `alone`, no process lives on while another library runs."""
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as cache:
        environment = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
        environment |= {"JAX_ENABLE_COMPILATION_CACHE": str("is_cached" in workload)}
        if not (alone or "is_cold" in workload):
            with copies_of(contestant, name, environment) as run:
                yield from map(run, range(rounds + 1))
            return
        for seed in range(rounds + 1):
            with copies_of(contestant, name, environment) as run:
                report = run(seed)
                report = run(seed) if seed and "is_cold" not in workload else report
            yield report | {"seconds": report["wall"]} if "is_cold" in workload else report

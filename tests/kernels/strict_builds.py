"""Builds of the kernels that only check them.

`warnings [MACHINE]` makes those errors. `tested` also runs the kernels' tests, and `sanitizers` runs them instrumented.
"""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxrl.kernels import build

TESTS = [
    str(Path(__file__).with_name(f"test_{name}.py"))
    for name in ("mlp", "layer_norm", "batch_norm", "convolution", "recurrent", "adam", "threefry", "operands")
]


def warnings(library, machine=None):
    build.build(library, flags=["-Wall", "-Wextra", "-Werror"], machine=machine or platform.machine())


def tested(library):
    warnings(library)
    tests(None, library)


def sanitizers(library):
    # The baseline gets AVX-512's vectors, so that their blocks and tails are checked on a CPU without it too.
    build.INSTRUCTION_SETS["baseline"] = (16, ["-Wno-psabi"])
    build.build(library, flags=["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
    # Python has neither runtime, and AddressSanitizer must find the C++ one to see XLA's exceptions.
    asked = ([*build.compiler(), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    runtimes = " ".join(subprocess.check_output(command, text=True).strip() for command in asked)
    environment = os.environ | {"LD_PRELOAD": runtimes, "ASAN_OPTIONS": "detect_leaks=0"}
    sys.exit(subprocess.call([sys.executable, "-m", __spec__.name, "tests", library], env=environment))


def tests(_, library):
    import pytest

    build.library_path = lambda: Path(library)
    sys.exit(pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", *TESTS]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        globals()[sys.argv[1]](Path(folder, "library.so"), *sys.argv[2:])

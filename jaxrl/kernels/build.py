"""Compiling the kernels. The install does this, and `python -m jaxrl.kernels.build` does it again.

The build hook runs this file before jaxrl and JAX are installed, so it imports only the standard library.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("native")

# Best first. For each, the floats in a vector and the compiler's flags. The baseline is SSE2, or NEON on Arm.
INSTRUCTION_SETS = {
    "avx512": (16, ["-mavx512f", "-mfma", "-mprefer-vector-width=512"]),
    "avx2": (8, ["-mavx2", "-mfma"]),
    "baseline": (4, []),
}
# Not -ffast-math: NaN and infinity must get through.
_MATH = ["-O2", "-fno-math-errno", "-ffp-contract=fast", "-fopenmp-simd"]
_FLAGS = ["-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", *_MATH]


class BuildError(RuntimeError):
    """The kernels cannot be built here."""


def library_path() -> Path:
    """Named after the sources and the platform, so that a library that was built from others is never loaded."""
    digest = hashlib.sha256()
    for path in [*sorted(SOURCES.glob("*.[ch]*")), Path(__file__)]:
        digest.update(path.read_bytes())
    return SOURCES.with_name(f"native-{sys.platform}-{platform.machine()}-{digest.hexdigest()[:12]}.so")


def compiler() -> list[str]:
    """The command that `CXX` names, or else the first of the usual ones."""
    if os.name != "posix":
        raise BuildError("the kernels are for Linux and macOS")
    for command in [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found")


def build(target: Path, *, flags: Sequence[str] = (), machine: str = platform.machine()) -> None:
    """Write the library to `target`, with further `flags` for the compiler."""
    command, jaxlib = compiler(), importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's headers, is not installed")
    command += [*_FLAGS, *flags, "-isystem", str(Path(jaxlib.origin).with_name("include"))]
    units = {name: [str(SOURCES / f"{name}.cc")] for name in ("handlers", "kernels", "threads")}
    for name, (lanes, own) in INSTRUCTION_SETS.items():
        if machine == "x86_64" or name == "baseline":
            defined = [f"-DJAXRL_LANES={lanes}", f"-DJAXRL_ROUTINES=k{name.capitalize()}"]
            units[name] = [str(SOURCES / "routines.cc"), *own, *defined]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda name: _run([*command, "-c", *units[name]], f"{folder}/{name}.o"), units))
        library = _run([*command, "-shared", *objects], f"{folder}/library")
        # A running process may have the old one mapped. Packaging, which may be under way too, skips *.so.
        os.replace(shutil.copy(library, target.with_name(f"draft-{os.getpid()}.so")), target)


def build_in_place() -> Path:
    """Build the package's own library, and remove any older ones.

    One with the same name is replaced too: it may come from another jaxlib's headers, and then need not load.
    """
    build(path := library_path())
    for older in set(path.parent.glob(f"{path.name.rpartition('-')[0]}-*.so")) - {path}:
        older.unlink(missing_ok=True)
    return path


def _run(command: list[str], output: str) -> str:
    done = subprocess.run([*command, "-o", output], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stderr}")
    return output


if __name__ == "__main__":
    try:
        print(build_in_place())
    except (BuildError, OSError) as error:
        sys.exit(f"The kernels were not built: {error}")

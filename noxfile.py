"""The environments, and what runs in each. `make test-cuda` runs the session of that name, and so on.

Sessions share environments, and some need several, so `environment` builds them in place of nox.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test-quick"]

option = os.environ.get
PYTHON, UV = option("PYTHON", sys.executable), option("UV", shutil.which("uv"))
HAS_TPU = any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0")))
NEWEST_JAX = "jax" + ("[cuda12]" if shutil.which("nvidia-smi") else "[tpu]" if HAS_TPU else "")
JAX = shlex.quote(option("JAX", f"{NEWEST_JAX}==0.10.2"))  # The benchmarks'.
KERNELS = [*sorted(Path("jaxrl/kernels/native").iterdir()), Path("jaxrl/kernels/build.py")]

# Ray, jax.distributed, ONNX Runtime, Weights & Biases and MLflow run where there is no network but loopback.
LOOPBACK_ONLY = option("LOOPBACK_ONLY", """unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' --""")
# The two test processes have a core each, so XLA's further threads would only spin.
ONE_THREAD = {"PJRT_NPROC": "1"}

_ROOT, _HOST, _JAX = "-c constraints.txt", "-c tests/extras/host/constraints.txt", "-c tests/extras/jax/constraints.txt"
# What pip installs into .venv-NAME, or for "dev" into .venv.
ENVIRONMENTS = {
    "dev": f"{_ROOT} -c tests/loggers/constraints.txt "
    "-e .[test,lint,docs,data,equinox,export,mctx,mlflow,plot,tensorboard,tune,video,wandb]",
    "host": f"{_ROOT} {_HOST} -e .[test,atari,box2d,data,envpool,highway,mctx,minatar,minigrid,mujoco,pettingzoo,ray] "
    "-r tests/extras/host/peers.txt",
    "jax": f"{_JAX} -e .[test,brax,craftax,gymnax,jumanji,mctx,pgx,playground,robotics]",
    "onnx": f"{_ROOT} onnxruntime",
    "c": f"{_ROOT} -r tests/deploy/onnx-to-c.txt",
    "cuda": "--no-deps --target .venv-cuda -r tests/cuda/compiler.txt",
    "oldest": "-c tests/oldest/constraints.txt -e .[equinox,export] chex hypothesis psutil pytest pytest-xdist",
    "notebook": f"{_ROOT} -e .[notebook]",
    "learning": f"{JAX} {_JAX} -e .[box2d,craftax,gymnax,jumanji,mctx,minigrid,mujoco,pgx,playground,plot,robotics]",
    "defaults": f"{_ROOT} {_HOST} -e .[box2d,minatar,mujoco] -r benchmarks/defaults-peers.txt",
    "bench": f"{JAX} -e .[atari,box2d,gymnax,mujoco]",
    "jax-peers": f"{JAX} -r benchmarks/jax-peers.txt",
    "python-peers": f"{JAX} -r benchmarks/python-peers.txt",
    "newest": f"{NEWEST_JAX} -e .",
    "newest-peers": f"{NEWEST_JAX} -r benchmarks/jax-peers.txt",
}


def in_tests(names):
    return " ".join(f"tests/{name}" for name in names.split())


ON_NEWEST = in_tests("""
    test_core.py test_distributions.py test_losses.py test_returns.py test_schedules.py
    api/test_help.py api/test_public_parts.py api/test_surface.py api/test_types.py
    kernels replay/test_sum_tree.py replay/test_transitions.py agents/test_ppo.py agents/test_off_policy.py
    training/test_loop.py training/test_train.py saving/test_formats.py
    extras/jax/test_pgx.py::test_minatar_trains_from_the_command_line""")
ON_OLDEST = in_tests("""
    oldest test_core.py kernels/test_threefry.py agents/test_ppo.py training/test_train.py
    saving/test_formats.py training/test_export.py deploy/test_rules.py""")
NNX = "tests/test_docs.py tests/agents/test_network_state.py -k 'networks.md or nnx'"


def run(session, command, *arguments, **variables):
    session.run(*shlex.split(command), *map(str, arguments), env=variables)


def pip_install(session, python, packages):
    pip = f"{python} -m pip install --no-compile --disable-pip-version-check"
    run(session, f"{f'{UV} pip install --python {python}' if UV else pip} --quiet {packages}")


def newest_python():
    return option("NEWEST_PYTHON") or subprocess.check_output([PYTHON, ".ci/newest_python.py"], text=True).strip()


def environment(session, name):
    """The folder of its programs. It is installed again only if its packages or the files that pin them changed."""
    folder, packages = Path(".venv" if name == "dev" else f".venv-{name}"), ENVIRONMENTS[name]
    files = [Path(word) for word in packages.split() if word.endswith(".txt")]
    files += [Path("pyproject.toml"), *KERNELS] if "-e ." in packages else []
    digest = hashlib.sha256(b"".join([packages.encode(), *map(Path.read_bytes, files)])).hexdigest()
    if not (stamp := folder / "installed").exists() or stamp.read_text() != digest:
        if "--target" in packages:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            pip_install(session, shlex.quote(PYTHON), packages)
        else:
            session.run(newest_python() if name.startswith("newest") else PYTHON, "-m", "venv", str(folder))
            pip_install(session, folder / "bin/python", packages)
        stamp.write_text(digest)
    return folder / "bin"


def pytest(session, name, arguments, *, under="", **variables):
    run(session, f"{under} {environment(session, name)}/pytest -q {arguments}", *session.posargs, **variables)


def python(session, name, arguments, **variables):
    run(session, f"{environment(session, name)}/python {arguments}", **variables)


def loopback_if_possible():
    """The manual's examples and the notebooks use ONNX Runtime, but must also run where there are no namespaces."""
    return (
        LOOPBACK_ONLY
        if subprocess.run(f"{LOOPBACK_ONLY} true", shell=True, capture_output=True).returncode == 0
        else ""
    )


@nox.session
def install(session):
    """Build the environments that are named."""
    for name in session.posargs:
        environment(session, name)


@nox.session
def lint(session):
    """ruff, mypy and import-linter; for the C++, clang-format and strict builds for x86-64 and Arm."""
    programs = environment(session, "dev")
    for command in ("ruff check .", "ruff format --check .", "mypy", "mypy tests/api/typed_program.py", "lint-imports"):
        run(session, f"{programs}/{command}")
    sources = [*(path for path in KERNELS if path.suffix in (".cc", ".h")), *Path("tests/kernels").glob("*.cc")]
    run(session, f"{option('CLANG_FORMAT', 'clang-format-14')} --dry-run --Werror", *sources)
    build = "-m tests.kernels.strict_builds warnings"
    python(session, "dev", build)
    python(session, "dev", f"{build} aarch64", CXX=option("ARM_CXX", "aarch64-linux-gnu-g++"))


@nox.session
def docs(session):
    """The manual and the API reference, into site/."""
    python(session, "dev", "-m docs.pages")
    run(session, ".venv/bin/zensical build --clean --strict")


@nox.session
def notebook(session):
    """Open the notebooks."""
    run(session, f"{environment(session, 'notebook')}/jupyter lab notebooks", *session.posargs)


@nox.session(name="test-quick", tags=["tests"])
def quick(session):
    """The tests that are not marked slow, the doctests and the manual's examples."""
    pytest(session, "dev", "-n 2 -m 'not slow'", under=loopback_if_possible(), **ONE_THREAD)


@nox.session(name="test-slow", tags=["tests"])
def slow(session):
    """The tests that compile and run many whole training loops."""
    pytest(session, "dev", "-n 2 -m slow -o testpaths=tests", under=loopback_if_possible(), **ONE_THREAD)


@nox.session(name="test-cuda", tags=["tests"])
def cuda(session):
    """The main agents' loops, compiled for a described GPU. It needs none."""
    plugin = environment(session, "cuda").parent
    nvcc = str(plugin.absolute() / "nvidia/cuda_nvcc")
    variables = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "JAXRL_KERNELS": "off"}
    flags = f"--xla_gpu_cuda_data_dir={nvcc} --xla_gpu_autotune_level=0"
    pytest(session, "dev", "-n 2 tests/cuda", PYTHONPATH=str(plugin), CUDA_ROOT=nvcc, XLA_FLAGS=flags, **variables)


@nox.session(name="test-kills", tags=["tests"])
def kills(session):
    """Real processes that are killed, starved of disk and resumed."""
    pytest(session, "dev", "-n 2 tests/kills")


@nox.session(name="test-scale", tags=["tests"])
def scale(session):
    """Two devices, two processes and Ray."""
    pytest(session, "host", "-n 2 tests/scale", under=LOOPBACK_ONLY)


@nox.session(name="test-deploy", tags=["tests"])
def deploy(session):
    """ONNX files, run where there is no JAX, and the route to C."""
    environment(session, "onnx")
    environment(session, "c")
    pytest(session, "dev", "-n 2 tests/deploy", under=LOOPBACK_ONLY, **ONE_THREAD)


@nox.session(name="test-loggers", tags=["tests"])
def loggers(session):
    """Weights & Biases and MLflow, writing local files."""
    pytest(session, "dev", "tests/loggers", under=LOOPBACK_ONLY)


@nox.session(name="test-sanitize", tags=["tests"])
def sanitize(session):
    """The kernels' tests under AddressSanitizer and UBSan."""
    python(session, "dev", "-m tests.kernels.strict_builds sanitizers")


@nox.session(name="test-clang", tags=["tests"])
def clang(session):
    """The kernels' tests, built by Clang with warnings as errors."""
    python(session, "dev", "-m tests.kernels.strict_builds tested", CXX=option("CLANG_CXX", "clang++-14"))


@nox.session(name="test-oldest", tags=["tests"])
def oldest(session):
    """A subset on the lowest versions that pyproject.toml allows."""
    pytest(session, "oldest", f"-n 2 --disable-warnings {ON_OLDEST}", under=LOOPBACK_ONLY, **ONE_THREAD)
    pytest(session, "oldest", f"--disable-warnings {NNX}", **ONE_THREAD)


@nox.session(name="test-extras", tags=["tests"])
def extras(session):
    """The adapters against the real libraries, in two environments because those conflict."""
    pytest(session, "host", "-n 2 --disable-warnings tests/extras/host")
    # gymnax needs an older Gymnasium, so the vector environments are tested on that one too.
    pytest(session, "jax", "-n 2 --disable-warnings tests/extras/jax tests/host/test_contract.py")


@nox.session(name="test-benchmark", tags=["tests"])
def benchmark(session):
    """The accelerator's benchmark still runs, at small sizes."""
    python(session, "dev", "benchmarks/accelerator.py --small --rounds 1")


@nox.session(name="test-package")
def package(session):
    """The wheel, the sdist and the last commit, each installed alone and run from an empty folder."""
    for folder in ("dist", ".venv-package"):
        shutil.rmtree(folder, ignore_errors=True)
    python(session, "dev", "-m build --quiet" + " --installer=uv" * bool(UV))
    session.run(newest_python(), "-m", "venv", ".venv-package")
    pip_install(session, ".venv-package/bin/python", f"-c tests/package/constraints.txt {wheel()}")
    pytest(session, "dev", "tests/package")


def wheel():
    return next(Path("dist").glob("*.whl"))


@nox.session(name="test-newest", requires=["test-package"])
def newest(session):
    """A subset on that wheel, with the newest Python and JAX."""
    tools = "chex hypothesis pgx pytest pytest-xdist scipy"
    pip_install(session, ".venv-package/bin/python", f"-c tests/package/constraints.txt {tools}")
    versions = 'import jax, sys; print("Python", sys.version.split()[0], "with jax", jax.__version__)'
    run(session, ".venv-package/bin/python -c", versions)
    run(session, f".venv-package/bin/pytest -q -n 2 {ON_NEWEST} -k 'not those_of_other_libraries'", **ONE_THREAD)


@nox.session(name="test-nnx", requires=["test-newest"], tags=["tests"])
def nnx(session):
    """The NNX tests, with the extra that takes JAX back to the newest on which NNX imports."""
    pip_install(session, ".venv-package/bin/python", f"-c tests/package/nnx-constraints.txt {wheel()}[equinox,nnx]")
    run(session, f".venv-package/bin/pytest -q {NNX}", **ONE_THREAD)


def time_beside_peers(session, name, **peers):
    flags = [f"--{kind}-peers {environment(session, each)}/python" for kind, each in peers.items()]
    python(session, name, f"benchmarks/speed.py {' '.join(flags)} {shlex.join(session.posargs)}")


@nox.session(requires=["bench-time-to-score", "bench-speed"])
def bench(session):
    """Both measures of speed."""


@nox.session(name="bench-time-to-score")
def bench_time_to_score(session):
    """The time from a new process to a good policy, beside SB3 and SBX."""
    peers = f"--peers {environment(session, 'python-peers')}/python"
    python(session, "bench", f"benchmarks/time_to_score.py {peers} {shlex.join(session.posargs)}")


@nox.session(name="bench-speed")
def bench_speed(session):
    """Steps a second, beside other libraries."""
    time_beside_peers(session, "bench", jax="jax-peers", python="python-peers")


@nox.session(name="bench-newest")
def bench_newest(session):
    """Speed on the newest Python and JAX."""
    time_beside_peers(session, "newest", jax="newest-peers")


@nox.session(name="bench-growth")
def bench_growth(session):
    """How costs grow with each size."""
    python(session, "bench", "benchmarks/growth.py")
    python(session, "bench", "benchmarks/folder_cost.py")


@nox.session(name="bench-overheads")
def bench_overheads(session):
    """The cost of one call of a policy."""
    python(session, "learning", f"benchmarks/overheads.py {shlex.join(session.posargs)}")


@nox.session(name="bench-learning")
def bench_learning(session):
    """The presets' scores."""
    python(session, "learning", f"benchmarks/learning.py {shlex.join(session.posargs)}")


@nox.session(name="bench-games")
def bench_games(session):
    """The strength of SelfPlayPPO and AlphaZero."""
    python(session, "learning", f"benchmarks/games.py {shlex.join(session.posargs)}")


@nox.session(name="bench-defaults")
def bench_defaults(session):
    """The defaults' scores."""
    python(session, "defaults", "benchmarks/units.py")
    python(session, "defaults", f"benchmarks/defaults.py {shlex.join(session.posargs)}")

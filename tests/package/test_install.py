"""Each way of installing gives a working command. `make test-package` builds dist/, and installs its wheel alone."""

import json
import os
import re
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-package/bin"


def output(folder, program, *arguments, **variables):
    usual = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}  # Those are for the tests' JAX.
    done = subprocess.run(
        [BIN / program, *arguments], cwd=folder, env=usual | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def repository_of(folder):
    """A new one with the last commit. On a shallow checkout, pip's partial clone can recurse without end."""
    archive, identity = folder / "head.tar", ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "archive", "--output", archive, "HEAD"], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(repository := folder / "jaxrl", filter="data")
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "jaxrl"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    return repository


def test_the_core_needs_no_nightly_and_no_torch(tmp_path):
    installed = json.loads(output(tmp_path, "pip", "list", "--format=json", "--disable-pip-version-check"))
    versions = {each["name"].lower(): each["version"] for each in installed}
    assert {"jaxrl", "jax", "flax"} <= versions.keys()
    assert [name for name in versions if re.search("torch|nightly|tensorflow|tfp", name)] == []
    assert {name: version for name, version in versions.items() if re.search(r"dev|\d(a|b|rc)\d", version)} == {}


@pytest.mark.parametrize("source", ["sdist", "git", "wheel"])
def test_it_solves_cartpole_with_its_preset_from_an_empty_folder(source, tmp_path, tmp_path_factory):
    (built,) = ROOT.glob("dist/*.whl" if source == "wheel" else "dist/*.tar.gz")
    package = f"jaxrl @ git+{repository_of(tmp_path_factory.mktemp('git')).as_uri()}" if source == "git" else built
    # The sdist is built with no compiler on the PATH. The wheel comes last, since the newest JAX is tested with it.
    variables = {"PATH": str(BIN), "CXX": ""} if source == "sdist" else {}
    output(tmp_path, "pip", "install", "--no-deps", "--force-reinstall", package, **variables)
    kernels = "plain JAX: the kernels were not built" if source == "sdist" else "native"
    assert re.search(f"kernels +{kernels}", output(tmp_path, "jaxrl", "info"))
    home = Path(output(tmp_path, "python", "-c", "import jaxrl; print(jaxrl.__file__)").strip()).parent
    assert home.is_relative_to(BIN.parent)
    assert {path.name for path in home.glob("presets/*.toml")} == {path.name for path in ROOT.glob("jaxrl/*/*.toml")}
    assert (home / "py.typed").exists()
    assert (home / "__init__.pyi").exists()
    assert list(home.parent.glob("jaxrl-*.dist-info/licenses/LICENSE"))

    line = output(tmp_path, "jaxrl", "train", "ppo", "CartPole-v1", "--out", "run")
    assert float(re.search(r"mean return ([\d.]+)", line)[1]) >= 475
    preset = tomllib.loads((ROOT / "jaxrl/presets/ppo.toml").read_text())["CartPole-v1"]
    assert json.loads((tmp_path / "run/settings.json").read_text())["num_envs"] == preset["num_envs"] > 1

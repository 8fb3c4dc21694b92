"""The command that builds the kernels, on a copy of their sources."""

import ctypes
import runpy
import shutil
import subprocess
import sys

import pytest

from jaxrl.kernels import build


@pytest.mark.usefixtures("native")
def test_the_command_replaces_a_library_that_does_not_load(tmp_path):
    script = shutil.copy(build.__file__, tmp_path)
    (tmp_path / "native").mkdir()
    for source in build.SOURCES.glob("*.cc"):  # Empty, since the real ones take ten seconds.
        (tmp_path / "native" / source.name).touch()
    (tmp_path / "native/handlers.cc").write_text('extern "C" [[gnu::visibility("default")]] int seven() { return 7; }')
    (library := runpy.run_path(script)["library_path"]()).write_text("from another jaxlib")
    subprocess.run([sys.executable, script], check=True)
    assert ctypes.CDLL(str(library)).seven() == 7

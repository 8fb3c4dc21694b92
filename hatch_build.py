"""Builds the native kernels into the wheel, or for an editable install in place. Without them the install goes on."""

import runpy
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

kernels = runpy.run_path(str(Path(__file__).parent / "jaxrl/kernels/build.py"))
# A library that is built on XLA's oldest supported headers loads in every later jaxlib, but not the other way round.
HEADERS = "jaxlib==0.10.*" if sys.version_info < (3, 15) else "jaxlib"


class KernelsHook(BuildHookInterface):
    def dependencies(self):
        try:
            kernels["compiler"]()
        except kernels["BuildError"]:
            return []
        return [HEADERS]

    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        library = Path(self.folder.name, kernels["library_path"]().name)
        try:
            if version == "editable":
                kernels["build_in_place"]()
                return
            kernels["build"](library)
        except (kernels["BuildError"], OSError) as error:
            self.app.display_warning(f"jaxrl will run on plain JAX, without its native kernels: {error}")
            return
        build_data["force_include"][str(library)] = f"jaxrl/kernels/{library.name}"
        # The library does not use Python's own interface, so one wheel serves every version.
        platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()

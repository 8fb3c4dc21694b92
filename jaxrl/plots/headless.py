"""MuJoCo's OpenGL on a machine with no display."""

import contextlib
import ctypes.util
import os
import re
import sys
import traceback
from collections.abc import Iterator

_VARIABLE = "MUJOCO_GL"
_BACKENDS = {"egl": "EGL", "osmesa": "OSMesa"}  # With their libraries.
_ADVICE = (
    "MuJoCo could not start OpenGL. With no display, set MUJOCO_GL=egl before Python starts, which needs a GPU's "
    "driver or Debian's libegl1 and libgl1-mesa-dri; or MUJOCO_GL=osmesa, which needs libosmesa6."
)


@contextlib.contextmanager
def mujoco_rendering() -> Iterator[None]:
    """Gymnasium would try GLFW, which needs a display. Choose an offscreen backend instead, unless the user has."""
    is_headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    backend = None
    if is_headless and "mujoco" in sys.modules and _VARIABLE not in os.environ:
        platform = os.environ.get("PYOPENGL_PLATFORM")
        usable = (name for name, library in _BACKENDS.items() if ctypes.util.find_library(library))
        if backend := platform if platform in _BACKENDS else next(usable, None):
            os.environ[_VARIABLE] = backend
    try:
        yield
    except Exception as error:
        # Each backend fails with another type of error.
        report = "".join(traceback.format_exception(error))
        if "mujoco" in report and re.search(r"OpenGL|gladLoadGL|_get_opengl_backend|\bEGL\b", report):
            raise OSError(_ADVICE) from error
        raise
    finally:
        if backend:
            del os.environ[_VARIABLE]

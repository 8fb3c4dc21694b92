"""MuJoCo's video with no display. Each case has its own process, since OpenGL's platform is chosen once."""

import ctypes.util
import os
import subprocess
import sys

import numpy as np
from PIL import Image

PROGRAM = """
import os, sys, jaxrl
from jaxrl.interfaces.random_policy import RandomPolicy
env, before = jaxrl.make("InvertedPendulum-v5"), os.environ.get("MUJOCO_GL")
jaxrl.record_video(RandomPolicy(spec=env.spec), env, sys.argv[1], max_steps=2)
assert os.environ.get("MUJOCO_GL") == before
"""
ADVICE = "OSError: MuJoCo could not start OpenGL. With no display, set MUJOCO_GL=egl"


def record(path, **variables):
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    environ = {name: value for name, value in os.environ.items() if name not in unset} | variables
    return subprocess.run([sys.executable, "-c", PROGRAM, path], env=environ, capture_output=True, text=True)


def test_it_is_drawn_offscreen_wherever_the_machine_has_a_driver(tmp_path):
    done = record(tmp_path / "a.gif")
    if done.returncode:
        assert not ctypes.util.find_library("EGL_mesa"), done.stderr
        assert ADVICE in done.stderr
    else:
        with Image.open(tmp_path / "a.gif") as image:
            assert np.asarray(image.convert("L")).std() > 1


def test_a_backend_that_needs_a_display_gets_advice_and_leaves_no_file(tmp_path):
    assert ADVICE in record(tmp_path / "a.gif", MUJOCO_GL="glfw").stderr
    assert list(tmp_path.iterdir()) == []

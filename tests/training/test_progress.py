"""The progress bar, in a real terminal, a real pipe and a real notebook kernel."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import nbclient
import nbformat

PROGRAM = """
import jaxrl
agent = jaxrl.DQN(hidden=(), warmup_steps=0)
_ = jaxrl.train(agent, jaxrl.make("GridWorld-2x2-v0"), steps=300)
"""
FINISHED = r"DQN.*300/300.*return -?\d.*\d steps/s.*\d:\d\d.*left"


def test_a_terminal_shows_return_speed_and_time_left():
    reader, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=terminal, env=os.environ | {"COLUMNS": "100"}):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert re.search(FINISHED, shown.decode())


def test_a_pipe_gets_nothing(capfd):
    exec(PROGRAM, {})
    assert capfd.readouterr() == ("", "")


def test_a_notebook_shows_one_bar_that_is_updated_in_place():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROGRAM)])
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300).execute()
    (output,) = notebook.cells[0].outputs
    assert re.search(FINISHED, output["data"]["text/plain"])

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def run_onnx():
    """`run_onnx(path, inputs)` gives the outputs by name, from the environment that `make test-deploy` builds."""
    python = os.environ.get("ONNX_PYTHON", HERE.parents[1] / ".venv-onnx" / "bin" / "python")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-I", HERE / "runtime.py"], **pipes) as server:

        def run(path, inputs):
            request = [str(path), {name: np.asarray(x).tolist() for name, x in inputs.items()}]
            print(json.dumps(request), file=server.stdin, flush=True)
            return {name: np.array(x) for name, x in json.loads(server.stdout.readline()).items()}

        yield run

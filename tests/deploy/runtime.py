"""Serves ONNX files in a Python that has no JAX. Requests and answers are lines of JSON."""

import functools
import importlib.util
import json
import sys

import numpy as np
import onnxruntime

DTYPES = {"float": "float32", "double": "float64"}

if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ["jax", "jaxlib", "jaxrl", "flax", "gymnasium", "onnx"]))
    load = functools.cache(onnxruntime.InferenceSession)
    for line in sys.stdin:
        path, given = json.loads(line)
        session = load(path)
        kinds = {each.name: each.type.removeprefix("tensor(")[:-1] for each in session.get_inputs()}
        inputs = {name: np.array(x, DTYPES.get(kinds[name], kinds[name])) for name, x in given.items() if name in kinds}
        outputs = zip(session.get_outputs(), session.run(None, inputs), strict=True)
        print(json.dumps({each.name: x.tolist() for each, x in outputs}), flush=True)

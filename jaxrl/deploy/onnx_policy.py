"""A policy's ONNX file, and the names of its inputs and outputs."""

import collections
from collections.abc import Callable, Sequence

import jax
import numpy as np
from gymnasium.spaces import Space

from jaxrl.core.types import PyTree
from jaxrl.deploy import onnx_check
from jaxrl.deploy.to_onnx.graph import Graph
from jaxrl.deploy.to_onnx.translate import translate

_INPUTS, _OUTPUTS = ("obs", "memory", "first", "last_reward", "seed"), ("action", "next_memory")


def onnx_file(function: Callable[..., PyTree], arguments: Sequence[PyTree], observation_space: Space) -> bytes:
    """The checked file of `function(obs)`, or of `function(obs, memory, first, last_reward, seed)`.

    `arguments` are shapes, with a symbolic batch size.
    """
    has_memory = len(arguments) > 1

    def run(*given: PyTree) -> PyTree:
        return function(*given) if has_memory else (function(*given),)

    traced, results = jax.make_jaxpr(run, return_shape=True)(*arguments)
    inputs, outputs = _named(_INPUTS, arguments), _named(_OUTPUTS, results)
    g = Graph(batch=inputs[0][1].shape[0])
    values = translate(
        g,
        traced,
        *(g.input(name, x.shape, x.dtype) if name else g.constant(0, x.dtype) for name, x in inputs),
    )
    pairs = zip(outputs, values, strict=True)
    content = g.serialized({name: (g.cast(value, x.dtype), x.shape) for (name, x), value in pairs if name})
    reference = onnx_check.Reference(run, arguments, [name for name, _ in inputs], [name for name, _ in outputs])
    tolerance = onnx_check.SHORT_FLOATS if g.has_short_floats else onnx_check.FLOAT32
    onnx_check.check(content, reference, observation_space, tolerance)
    return content


def _named(roots: Sequence[str], trees: Sequence[PyTree]) -> list[tuple[str, np.ndarray]]:
    """Each leaf with its dotted path. Memory of size 0 has no name, and is left out of the file."""
    named = []
    for root, tree in zip(roots, trees, strict=False):
        if root.endswith("memory"):
            numbers = np.cumsum([0 not in x.shape for x in tree]) - 1
            named += [("" if 0 in x.shape else f"{root}.{number}", x) for number, x in zip(numbers, tree, strict=True)]
        else:
            for path, x in jax.tree.leaves_with_path(tree):
                named.append((f"{root}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else root, x))
    for name, count in collections.Counter(name for name, _ in named).items():
        if name and count > 1:
            raise ValueError(f"{count} parts of a space would have the name {name!r} in ONNX; rename one of the keys.")
    return named

"""A policy's ONNX file: the names of its inputs and outputs, and its check against the policy."""

import collections
import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from jaxrl.analysis.to_onnx.graph import Graph
from jaxrl.analysis.to_onnx.translate import translated
from jaxrl.core import extras, spaces
from jaxrl.core.types import PyTree

_INPUTS, _OUTPUTS = ("obs", "memory", "first", "last_reward", "seed"), ("action", "next_memory")
_ROWS, _STEPS = 32, 3
# The largest error as a share of an output's scale, and the share of rows in which rounding may tip a discrete choice.
_FLOAT32, _SHORT_FLOATS = (1e-3, 0.03), (5e-2, 0.15)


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
    values = translated(
        g,
        traced,
        *(g.input(name, x.shape, x.dtype) if name else g.constant(0, x.dtype) for name, x in inputs),
    )
    pairs = zip(outputs, values, strict=True)
    content = g.serialized({name: (g.cast(value, x.dtype), x.shape) for (name, x), value in pairs if name})
    _check(
        content,
        _trials(jax.jit(run), arguments, observation_space),
        *(_SHORT_FLOATS if g.has_short_floats else _FLOAT32),
    )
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


Trial = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


def _trials(run: Callable[..., PyTree], arguments: Sequence[PyTree], observation_space: Space) -> Iterator[Trial]:
    """Random inputs and the policy's outputs, for some steps in a row."""
    rng = np.random.default_rng(0)
    memory = [np.zeros((_ROWS, *x.shape[1:]), x.dtype) for x in jax.tree.leaves(arguments[1:2])]
    for step in range(_STEPS):
        given = [spaces.map_leaves(lambda space: _sampled(rng, space), observation_space)]
        if memory:
            first = rng.random(_ROWS) < (0.25 if step else 1)
            given += [tuple(memory), first, rng.normal(size=_ROWS).astype(np.float32), np.array(step, np.uint32)]
        with jax.default_matmul_precision("highest"):  # A GPU would round the factors of products.
            results = jax.tree.map(np.asarray, run(*given))
        memory = jax.tree.leaves(results[1:])
        inputs, outputs = _named(_INPUTS, given), _named(_OUTPUTS, results)
        yield {name: x for name, x in inputs if name}, {name: x for name, x in outputs if name}


def _sampled(rng: np.random.Generator, space: Box | Discrete | MultiBinary | MultiDiscrete) -> np.ndarray:
    """`space.sample` would move the space's own generator on, and overflows where 3e38 stands for no bound."""
    shape, dtype = (_ROWS, *(space.shape or ())), spaces.dtype_of(space)
    if isinstance(space, MultiBinary):
        return rng.integers(2, size=shape).astype(dtype)
    if isinstance(space, Discrete | MultiDiscrete):
        count = space.n if isinstance(space, Discrete) else space.nvec
        return (space.start + rng.integers(0, count, shape)).astype(dtype)
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    is_bounded = (low > -1e9) & (high < 1e9)
    uniform = rng.uniform(np.where(is_bounded, low, 0), np.where(is_bounded, high, 0), shape)
    values = np.where(is_bounded, uniform, np.clip(np.clip(0, low, high) + 2 * rng.normal(size=shape), low, high))
    return (values if jnp.issubdtype(dtype, jnp.floating) else values.round()).astype(dtype)


def _runtime() -> ModuleType:
    # Its official builds report to Microsoft unless this is set when they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return extras.load("onnxruntime", extra="export")


def _check(content: bytes, trials: Iterator[Trial], tolerance: float, tipped_share: float) -> None:
    runtime = _runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    tipped: list[bool] = []
    for inputs, outputs in trials:
        for rows in (_ROWS, 1):
            found = session.run(list(outputs), {name: x[:rows] if x.ndim else x for name, x in inputs.items()})
            pairs = {name: (ours, x[:rows]) for (name, x), ours in zip(outputs.items(), found, strict=True)}
            is_tipped = np.zeros(rows, bool)
            for name, (ours, theirs) in pairs.items():
                if ours.shape != theirs.shape:
                    raise _mismatch(f"{name} has the shape {ours.shape}, not {theirs.shape}")
                if theirs.dtype.kind != "f":
                    is_tipped |= (ours != theirs).reshape(rows, -1).any(1)
            tipped += is_tipped.tolist()
            for name, (ours, theirs) in pairs.items():
                if theirs.dtype.kind == "f":
                    scale = np.abs(outputs[name]).max(0, initial=1, where=np.isfinite(outputs[name]))
                    is_wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
                    is_wrong[is_tipped] = False
                    if is_wrong.any():
                        raise _mismatch(
                            f"{name} is {ours[is_wrong][0]:g} where the policy gives {theirs[is_wrong][0]:g}"
                        )
    if np.mean(tipped) > tipped_share:
        raise _mismatch(f"it chose another action for {sum(tipped)} of {len(tipped)} observations")


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"the ONNX model does not act as the policy does, so it was not written: {problem}. A name that ends in .jax "
        "gives JAX's own format."
    )

"""Primitives that combine elements: products, convolutions, pooling, reductions and sorting."""

import dataclasses
import functools
import math

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl.analysis.to_onnx.graph import FLOAT, INT, Graph, Unsupported, Value
from jaxrl.analysis.to_onnx.indexing import padded
from jaxrl.analysis.to_onnx.registry import operand, result, rule

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_POOLS = {"reduce_window_sum": ("Add", 0), "reduce_window_max": ("Max", -np.inf), "reduce_window_min": ("Min", np.inf)}


@rule("dot_general")
def _dot(g: Graph, equation: JaxprEqn, *factors: Value) -> Value:
    summed, batched = equation.params["dimension_numbers"]
    dtype = FLOAT if FLOAT in (factors[0].dtype, factors[1].dtype) else INT

    def as_matrices(side: int) -> Value:
        shape = operand(equation, side).shape
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batched[side])]
        rows, columns = (summed[side], free) if side else (free, summed[side])
        x = g.transpose(g.cast(factors[side], dtype), [*batched[side], *rows, *columns])
        groups = [*([axis] for axis in batched[side]), rows, columns]
        return g.reshape(x, [math.prod(shape[axis] for axis in group) for group in groups])

    if 0 in operand(equation).shape:
        return g.expand(g.constant(0, dtype), result(equation).shape)
    return g.reshape(g.op("MatMul", as_matrices(0), as_matrices(1)), result(equation).shape)


@rule("conv_general_dilated")
def _convolution(g: Graph, equation: JaxprEqn, images: Value, kernel: Value) -> Value:
    params = equation.params
    if params["batch_group_count"] != 1:
        raise Unsupported(" with batch groups")
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    images, padding = g.transpose(g.cast(images, FLOAT), image_axes), np.array(params["padding"])
    if max(params["lhs_dilation"]) > 1 or padding.min() < 0:
        spread = [(*edges, step - 1) for edges, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
        shape = [operand(equation).shape[axis] for axis in image_axes]
        images, padding = padded(g, images, shape, g.constant(0, FLOAT), [(0, 0, 0)] * 2 + spread), 0 * padding
    convolved = g.op(
        "Conv",
        images,
        g.transpose(g.cast(kernel, FLOAT), kernel_axes),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=padding.T.ravel().tolist(),
        group=params["feature_group_count"],
    )
    return g.transpose(convolved, np.argsort(result_axes).tolist())


@rule(*_POOLS)
def _pool(g: Graph, equation: JaxprEqn, x: Value) -> Value:
    """One axis at a time, from strided slices. ONNX's own pooling has a fixed layout, and limits the padding."""
    (operator, neutral), params = _POOLS[equation.primitive.name], equation.params
    if x.dtype != FLOAT:
        neutral = np.clip(neutral, -(2**31), 2**31 - 1)
    spread = [(*edges, step - 1) for edges, step in zip(params["padding"], params["base_dilation"], strict=True)]
    x = padded(g, x, operand(equation).shape, g.constant(neutral, x.dtype), spread)
    windows = zip(params["window_dimensions"], params["window_strides"], params["window_dilation"], strict=True)
    for axis, (width, stride, dilation) in enumerate(windows):
        if (width, stride) != (1, 1):
            reach = (result(equation).shape[axis] - 1) * stride + 1
            taps = [g.slice(x, axis, tap * dilation, tap * dilation + reach, stride) for tap in range(width)]
            x = functools.reduce(functools.partial(g.op, operator), taps)
    return x


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(g: Graph, equation: JaxprEqn, x: Value) -> Value:
    name = equation.primitive.name.removeprefix("reduce_")
    if name in ("and", "or") and x.dtype == INT:
        raise Unsupported(" of integers")
    axes = g.constant(equation.params["axes"])
    return g.op(f"Reduce{_REDUCTIONS[name]}", g.number(x), axes, keepdims=0, noop_with_empty_axes=1)


@rule("argmax", "argmin")
def _arg_extreme(g: Graph, equation: JaxprEqn, x: Value) -> Value:
    operator = "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    x = g.cast(x, np.dtype(np.float64)) if x.dtype == INT else g.cast(x, FLOAT)
    return g.op(operator, x, dtype=INT, axis=equation.params["axes"][0], keepdims=0)


@rule("cumsum")
def _cumulative_sum(g: Graph, equation: JaxprEqn, x: Value) -> Value:
    return g.op("CumSum", x, g.constant(equation.params["axis"]), reverse=int(equation.params["reverse"]))


@rule("top_k")
def _top_k(g: Graph, equation: JaxprEqn, x: Value) -> tuple[Value, Value]:
    return _ranked(g, x, equation.params["k"], equation.params.get("axis", -1), largest=True)


@rule("sort")
def _sort(g: Graph, equation: JaxprEqn, *operands: Value) -> list[Value]:
    if equation.params["num_keys"] != 1:
        raise Unsupported(" by several keys")
    axis = equation.params["dimension"]
    _, order = _ranked(g, operands[0], operand(equation).shape[axis], axis, largest=False)
    return [g.op("GatherElements", x, order, axis=axis) for x in operands]


def _ranked(g: Graph, x: Value, count: int, axis: int, *, largest: bool) -> tuple[Value, Value]:
    values = g.op("TopK", g.number(x), g.sizes([count]), outputs=2, axis=axis, largest=int(largest))
    return values, dataclasses.replace(values, dtype=INT, index=1)

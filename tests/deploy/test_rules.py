"""Each translation against JAX, where rules go wrong: at zeros of either sign, at the ends of a dtype and in tails."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from jaxrl.deploy.to_onnx.graph import Graph
from jaxrl.deploy.to_onnx.translate import translate

MAGNITUDES = [0, 1e-30, 1e-8, 1e-3, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 5, 9, 17, 30, 80, 88, 100, 1e4, 2**23 + 1]
MAGNITUDES += [2**31, 2**32, 2**63, 1e20, 3e38, np.inf]
FLOATS = np.float32([*MAGNITUDES, *(-np.float32(MAGNITUDES)), np.nan])
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32]


def floats(count=200):
    """The special values, and a seeded sample over 16 orders of magnitude."""
    rng = np.random.default_rng(0)
    return np.float32([*FLOATS, *rng.normal(size=count) * 10 ** rng.uniform(-8, 8, count), *rng.normal(0, 4, count)])


def integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    special = [low, low + 1, -33, -7, -2, -1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, high // 2 + 1, high - 1, high]
    drawn = np.random.default_rng(0).integers(low, high, 10, dtype)
    return np.array([*(x for x in special if low <= x <= high), *drawn], dtype)


def pairs(values):
    return [np.array(side, values.dtype) for side in zip(*itertools.product(values, repeat=2), strict=True)]


def tables(values):
    """Rows of six, drawn with replacement so that there are ties."""
    return np.random.default_rng(0).choice(values, (300, 6))


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def assert_agree(functions, *arguments):
    """They share one graph and one compilation. Floats agree to 1e-4 of their own size, however small that is."""

    def run(*given):
        return [function(*given) for function in functions.values()]

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in arguments]
    traced, results = jax.make_jaxpr(run, return_shape=True)(*shapes)
    g = Graph(batch)
    values = translate(g, traced, *(g.input(str(i), x.shape, x.dtype) for i, x in enumerate(shapes)))
    outputs = {name: (g.cast(v, x.dtype), x.shape) for name, v, x in zip(functions, values, results, strict=True)}
    session = onnxruntime.InferenceSession(g.serialized(outputs))
    found = session.run(None, {each.name: arguments[int(each.name)] for each in session.get_inputs()})

    wrong = {}
    for name, ours, theirs in zip(functions, found, map(np.asarray, jax.jit(run)(*arguments)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        is_same = np.isclose(ours, theirs, 1e-4, 1e-37, equal_nan=True) if ours.dtype.kind == "f" else ours == theirs
        if len(rows := np.flatnonzero(~is_same.reshape(len(ours), -1).all(1))):
            wrong[name] = [f"{[x[i].tolist() for x in arguments]} gives {ours[i]}, not {theirs[i]}" for i in rows[:4]]
    assert not wrong, "\n".join(f"{name}: {examples}" for name, examples in wrong.items())


def angle(x):
    """It shows the sign of a zero."""
    return jnp.arctan2(x, -1.0)


def test_functions_of_a_float():
    functions = named(lax, "abs acos acosh asin asinh atan atanh cbrt ceil cosh erf erfc exp exp2 expm1 floor")
    functions |= named(lax, "is_finite log log1p logistic neg round rsqrt sign sinh sqrt square tanh")
    functions |= named(jnp, "isnan isinf log2 log10 rint trunc nan_to_num reciprocal")
    functions |= named(jax.nn, "celu elu leaky_relu log_sigmoid mish relu relu6 selu silu soft_sign softplus")
    functions |= {f"x**{n}": lambda x, n=n: x**n for n in (-2, -1, 0, 3, 0.5, -1.5, 2.0)}
    functions |= {f"to {t.__name__}": lambda x, t=t: x.astype(t) for t in (*INTEGERS, bool)}
    functions |= {
        "float16": lambda x: x.astype(jnp.float16).astype(jnp.float32),
        "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
        "log of sigmoid": lambda x: jnp.log(jax.nn.sigmoid(jnp.minimum(x, 0))),
        "exp is positive": lambda x: jnp.exp(x) > 0,
        "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    }
    assert_agree(functions, floats())


def test_trigonometry():
    assert_agree(named(lax, "sin cos tan"), floats())


def test_a_zero_keeps_its_sign():
    functions = named(lax, "neg abs ceil floor round sign sqrt tanh sin cbrt expm1 log1p") | {"rint": jnp.rint}
    functions |= {
        "first of where": lambda x: jnp.where(x < 1, x, 2 * x + 1),
        "second of where": lambda x: jnp.where(x > 1, 2 * x + 1, x),
        "product": lambda x: x * -3,
        "relu": jax.nn.relu,
        "clip": lambda x: jnp.clip(x, -1, 1),
    }
    assert_agree(
        {name: lambda x, f=f: angle(f(x)) for name, f in functions.items()}, np.float32([0, -0.0, 0.2, -0.2] * 9)
    )


def test_functions_of_two_floats():
    functions = named(lax, "add sub mul div rem pow atan2 max min eq ne lt le gt ge")
    functions |= named(jnp, "hypot logaddexp fmax heaviside")
    functions |= {
        "bearing": lambda y, x: jnp.arctan2(y, -x),
        "clamp": lambda x, y: lax.clamp(-abs(y), x, abs(y)),
        "guarded": lambda x, y: jnp.where(y != 0, x / y, 0),
    }
    assert_agree(functions, *pairs(floats(10)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_of_integers(dtype):
    functions = named(lax, "add sub mul div rem max min eq lt ge bitwise_and bitwise_or bitwise_xor")
    functions |= named(lax, "shift_left shift_right_logical shift_right_arithmetic")
    functions |= named(jnp, "floor_divide mod true_divide")
    unary = named(jnp, "abs negative sign invert square") | {"cube": lambda x: x**3, "by -1": lambda x: x // ~dtype(0)}
    unary |= {f"to {t.__name__}": lambda x, t=t: x.astype(t) for t in (*INTEGERS, bool, np.float32)}
    functions |= {name: lambda x, y, f=f: f(x) for name, f in unary.items()}
    functions["guarded"] = lambda x, y: jnp.where(y > 0, x // y, 0)
    # Through a float, an overflow shows that the cast of the output would hide.
    assert_agree(
        functions | {f"{k} as float": lambda *x, f=f: f(*x).astype(float) for k, f in functions.items()},
        *pairs(integers(dtype)),
    )


def test_division_of_64_bit_integers():
    with jax.enable_x64():
        functions = named(lax, "div rem add mul max min lt") | named(jnp, "floor_divide mod")
        assert_agree(functions, *pairs(integers(np.int64)))
        assert_agree({"to int64": lambda x: x.astype(np.int64)}, floats())


ALONG_ROWS = {
    name: lambda x, f=f: f(x, axis=1) for name, f in named(jnp, "max min argmax argmin sort argsort any all").items()
}


def pooled(x, start, operator):
    return lax.reduce_window(x, np.array(start, x.dtype), operator, (1, 3), (1, 2), "SAME")


def test_reductions_of_floats():
    functions = ALONG_ROWS | {
        "max pool": lambda x: pooled(x, -np.inf, lax.max),
        "logsumexp": lambda x: jax.nn.logsumexp(x, 1),
        "softmax": jax.nn.softmax,
        "masked softmax": lambda x: jax.nn.softmax(x, where=x < 1),
        "top_k": lambda x: lax.top_k(x, 3)[0],
    }
    assert_agree(functions, tables(FLOATS))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_reductions_of_integers(dtype):
    functions = ALONG_ROWS | {
        "sum": lambda x: x.sum(1, dtype),
        "prod": lambda x: x.prod(1, dtype),
        "cumsum": lambda x: x.cumsum(1, dtype),
        "dot": lambda x: jnp.einsum("bi,bi->b", x, x),
        "sum pool": lambda x: pooled(x, 0, lax.add),
        "max pool": lambda x: pooled(x, np.iinfo(dtype).min, lax.max),
        "min pool": lambda x: pooled(x, np.iinfo(dtype).max, lax.min),
        "top_k": lambda x: lax.top_k(x, 3)[1],
        "scatter": jax.vmap(lambda x: x.at[jnp.array([0, 0, 1])].add(x[3:]).at[jnp.array([2, 2])].mul(x[4:])),
    }
    as_floats = {f"{name} as float": lambda x, f=f: f(x).astype(float) for name, f in functions.items()}
    assert_agree(functions | as_floats, tables(integers(dtype)))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_indices_out_of_bounds(dtype):
    table = jnp.arange(1.0, 9.0)
    functions = {
        "index": lambda i: table[i],
        "take": lambda i: jnp.take(table, i),
        "take integers": lambda i: jnp.take(jnp.arange(8), i),
        "clip": lambda i: jnp.take(table, i, mode="clip"),
        "slice": lambda i: lax.dynamic_slice_in_dim(table, i, 3),
        "update": lambda i: lax.dynamic_update_slice_in_dim(table, jnp.zeros(3), i, 0),
        "set": lambda i: table.at[i].set(0.0),
        "one_hot": lambda i: jax.nn.one_hot(i, 8),
        "switch": lambda i: lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], 1.0),
    }
    assert_agree({name: jax.vmap(function) for name, function in functions.items()}, integers(dtype))

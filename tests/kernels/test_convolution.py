"""The convolution's kernels beside XLA's convolution."""

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels.mlp import convolution
from tests.kernels.test_mlp import assert_alike, calls

pytestmark = pytest.mark.usefixtures("native")


def plain(images, weights, biases, stride, activation):
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(images, weights, (stride, stride), "VALID", dimension_numbers=layout) + biases
    return x if activation is None else getattr(jax.nn, activation)(x)


def layer(images, height, width, channels, side, features):
    random = np.random.default_rng([images, height, width, channels, side, features])
    shapes = (images, height, width, channels), (side, side, channels, features), (features,)
    scales = 1, (side * side * channels) ** -0.5, 0.3
    return [(scale * random.standard_normal(shape)).astype("f") for shape, scale in zip(shapes, scales, strict=True)]


def both_passes(function, stride, activation):
    def run(*primals):
        outputs, pull_back = jax.vjp(lambda *each: function(*each, stride, activation), *primals)
        return outputs, pull_back(np.cos(np.arange(outputs.size, dtype="f")).reshape(outputs.shape))

    return run


@settings(max_examples=10)
@given(
    images=st.integers(1, 9),
    margins=st.tuples(st.integers(0, 11), st.integers(0, 11)),
    channels=st.integers(1, 19),
    side=st.integers(1, 5),
    features=st.integers(1, 70),
    stride=st.integers(1, 4),
    activation=st.sampled_from([None, "tanh", "gelu"]),
)
@example(images=5, margins=(76, 76), channels=4, side=8, features=32, stride=4, activation="tanh")
@example(images=33, margins=(6, 6), channels=64, side=3, features=64, stride=1, activation=None)
def test_outputs_and_gradients_are_xlas(variants, images, margins, channels, side, features, stride, activation):
    primals = layer(images, side + margins[0], side + margins[1], channels, side, features)
    ours, expected = jax.jit(both_passes(convolution, stride, activation)), both_passes(plain, stride, activation)
    assert calls(ours, *primals) == (1, 1)
    expected = jax.jit(expected)(*primals)
    for results in variants(lambda: ours(*primals)):
        assert_alike(results, expected)


def test_nan_and_infinity_go_where_xla_takes_them(variants):
    ours, theirs = (jax.jit(lambda *x, f=function: f(*x, 2, "relu")) for function in (convolution, plain))
    for place, bad in [(0, np.nan), (0, np.inf), (1, np.nan), (2, np.nan)]:
        primals = layer(3, 7, 7, 2, 3, 5)
        primals[place].flat[-1] = bad
        for results in variants(lambda primals=primals: ours(*primals)):
            np.testing.assert_array_equal(np.isfinite(results), np.isfinite(theirs(*primals)))


@pytest.mark.parametrize("axes", [(0, None, None), (0, 0, 0)], ids=["shared weights", "own weights"])
def test_vmap_and_forward_mode(axes):
    primals = [x if axis is None else np.stack([x, -x]) for x, axis in zip(layer(3, 6, 5, 2, 2, 5), axes, strict=True)]

    def results(function):
        tangents = jax.vmap(lambda *x: jax.jvp(lambda *y: function(*y, 2, "tanh"), x, x), axes)
        return jax.jit(lambda *x: (jax.vmap(both_passes(function, 2, "tanh"), axes)(*x), tangents(*x)))(*primals)

    assert_alike(results(convolution), results(plain))

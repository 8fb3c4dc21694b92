"""The MLP kernels beside plain JAX."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels.mlp import ACTIVATIONS, mlp

pytestmark = pytest.mark.usefixtures("native")


def plain(x, parameters, activation, *, has_head):
    layers = list(zip(parameters[::2], parameters[1::2], strict=True))
    for i, (weights, biases) in enumerate(layers):
        x = x @ weights + biases
        x = x if has_head and i == len(layers) - 1 else getattr(jax.nn, activation)(x)
    return x


def network(rows, widths, *, batch=()):
    """Inputs, parameters and cotangents."""
    random = np.random.default_rng([rows, *widths])

    def normal(*shape, scale=1.0):
        return (scale * random.standard_normal((*batch, *shape))).astype("f")

    layers = [(normal(i, o, scale=i**-0.5), normal(o, scale=0.3)) for i, o in itertools.pairwise(widths)]
    return normal(rows, widths[0]), [*itertools.chain(*layers)], normal(rows, widths[-1])


def both_passes(function, activation="tanh", has_head=True):
    def run(x, parameters, cotangents):
        apply = functools.partial(function, activation=activation, has_head=has_head)
        return apply(x, parameters), jax.vjp(apply, x, parameters)[1](cotangents)

    return run


def assert_alike(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        scale = np.abs(b, where=np.isfinite(b), out=np.zeros_like(b)).max()
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5 * scale, strict=True)


def calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return text.count("@jaxrl_mlp_forward"), text.count("@jaxrl_mlp_backward")


@settings(max_examples=20)
@given(
    rows=st.integers(1, 210),
    widths=st.lists(st.integers(1, 9) | st.integers(10, 130), min_size=2, max_size=5),
    activation=st.sampled_from(sorted(ACTIVATIONS)),
    has_head=st.booleans(),
)
@example(rows=517, widths=[300, 71, 263, 3], activation="silu", has_head=True)
@example(rows=128, widths=[4, 64, 64, 2], activation="tanh", has_head=True)
@example(rows=50, widths=[3, 259, 115, 7], activation="gelu", has_head=False)
@example(rows=261, widths=[275, 515], activation="gelu", has_head=False)
@example(rows=67, widths=[1030, 65], activation="relu", has_head=True)
@example(rows=1, widths=[1, 1], activation="elu", has_head=False)
def test_outputs_and_gradients_are_those_of_plain_jax(variants, rows, widths, activation, has_head):
    arguments, ours = network(rows, widths), jax.jit(both_passes(mlp, activation, has_head))
    expected = jax.jit(both_passes(plain, activation, has_head))(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_and_its_slope_hold_over_the_whole_range(variants, activation):
    large = np.geomspace(1e-20, 1e10, 500)
    x = np.concatenate([np.linspace(-20, 20, 4001), large, -large, [0, np.inf, -np.inf, np.nan]]).astype("f")[:, None]
    arguments = x, [np.ones((1, 1), "f"), np.zeros(1, "f")], np.ones_like(x)
    ours = jax.jit(both_passes(mlp, activation, False))
    values, (slopes, _) = jax.jit(both_passes(plain, activation, False))(*arguments)
    for outputs, (gradients, _) in variants(lambda: ours(*arguments)):
        np.testing.assert_allclose(outputs, values, rtol=1e-6, atol=4e-6 if activation in ("gelu", "silu") else 0)
        np.testing.assert_allclose(gradients[:-3], slopes[:-3], atol=1e-5)
        np.testing.assert_array_equal(np.isnan(gradients[-1]), np.isnan(slopes[-1]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_go_where_plain_jax_takes_them(variants, activation):
    ours, theirs = (jax.jit(both_passes(function, activation)) for function in (mlp, plain))
    clean, structure = jax.tree.flatten(network(37, [5, 19, 11, 3]))
    for place, bad in itertools.product(range(len(clean)), (np.nan, np.inf, -np.inf)):
        arrays = [array.copy() for array in clean]
        arrays[place].flat[-1] = bad
        arguments = structure.unflatten(arrays)
        expected = jax.tree.leaves(theirs(*arguments))
        for results in variants(functools.partial(ours, *arguments)):
            for a, b in zip(jax.tree.leaves(results), expected, strict=True):
                np.testing.assert_array_equal(np.isfinite(a), np.isfinite(b))


@pytest.mark.parametrize("sparse", [0, 2], ids=["inputs", "cotangents"])
def test_a_large_layer_skips_zeros_but_not_their_products_with_infinity(variants, sparse):
    ours, theirs = (jax.jit(both_passes(function)) for function in (mlp, plain))
    arguments = x, (weights, _), cotangents = network(192, [512, 384] if sparse else [384, 326])
    np.maximum(arguments[sparse], 0, out=arguments[sparse])
    weights[3, 5] = (x if sparse else cotangents)[7, 9] = np.inf
    expected = theirs(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


def test_a_row_gives_the_same_bits_in_any_batch():
    """So that PPO's first ratios are exactly 1."""
    x, parameters, _ = network(131, [7, 64, 37, 3])
    run = jax.jit(functools.partial(mlp, activation="tanh", has_head=True))
    np.testing.assert_array_equal(run(x[-3:], parameters), run(x, parameters)[-3:])


@pytest.mark.parametrize("wanted", [0, 1], ids=["inputs", "parameters"])
def test_a_gradient_is_one_call_each_way(wanted):
    def gradient(function):
        return jax.grad(lambda *given: jnp.sin(function(*given, "relu", has_head=True)).sum(), wanted)

    x, parameters, _ = network(70, [5, 64, 64, 2])
    assert calls(gradient(mlp), x, parameters) == (1, 1)
    assert_alike(jax.jit(gradient(mlp))(x, parameters), jax.jit(gradient(plain))(x, parameters))


@pytest.mark.parametrize(("axes", "is_native"), [((0, 0, 0), True), ((None, 0, None), True), ((0, None, 0), False)])
def test_nested_vmaps_give_each_member_its_own_result(variants, axes, is_native):
    def mapped(function):
        return jax.vmap(jax.vmap(both_passes(function), axes), axes)

    whole = network(70, [3, 65, 64, 2], batch=(2, 3))
    arguments = [jax.tree.map(lambda x: x[0, 0], a) if axis is None else a for a, axis in zip(whole, axes, strict=True)]
    assert any(calls(mapped(mlp), *arguments)) == is_native
    ours, expected = jax.jit(mapped(mlp)), jax.jit(mapped(plain))(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


@pytest.mark.parametrize("activation", ["tanh", "gelu", "elu"])
def test_forward_mode_and_second_derivatives_are_right(activation):
    x, parameters, _ = network(6, [3, 5, 4, 2])

    def derivatives(function):
        def loss(parameters):
            return jnp.square(function(x, parameters, activation, has_head=True)).sum()

        def after_a_step(parameters):
            return loss(jax.tree.map(lambda w, g: w - 0.1 * g, parameters, jax.grad(loss)(parameters)))

        def directional(parameters):
            return jax.jvp(loss, (parameters,), (parameters,))[1]

        of_one_bias = jax.grad(lambda bias: loss([*parameters[:-1], bias]))
        return (
            jax.value_and_grad(directional)(parameters),
            jax.grad(jax.checkpoint(after_a_step))(parameters),
            jax.jacfwd(of_one_bias)(parameters[-1]),
        )

    assert_alike(jax.jit(lambda: derivatives(mlp))(), jax.jit(lambda: derivatives(plain))())


def test_it_is_plain_jax_outside_jit_in_an_export_and_on_other_platforms():
    arguments, run = network(9, [3, 5, 2]), both_passes(mlp)
    expected = jax.jit(both_passes(plain))(*arguments)
    assert_alike(run(*arguments), expected)
    exported = jax.export.export(jax.jit(run))(*arguments)
    assert "custom_call @jaxrl" not in exported.mlir_module()
    assert_alike(exported.call(*arguments), expected)
    for platform in ("cuda", "tpu"):
        assert "@jaxrl_" not in jax.jit(run).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()

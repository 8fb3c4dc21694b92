"""The MLP kernels with LayerNorm and dropout, beside flax's own layers."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels.mlp import ACTIVATIONS
from jaxrl.networks.torsos import MLP, computed, deferred, dense
from tests.helpers import KEY
from tests.kernels.test_mlp import assert_alike, calls

pytestmark = pytest.mark.usefixtures("native")


class Network(nn.Module):
    mlp: MLP
    outputs: int | None = 3

    @nn.compact
    def __call__(self, x, *, defers, train=True):
        features = deferred(self.mlp, x, train=train) if defers else self.mlp(x, train)
        return dense(self.outputs, gain=None)(features) if self.outputs else computed(features)


def both_ways(network, **mode):
    """Functions of the parameters and the inputs: through the kernels, and through flax."""

    def apply(params, x, defers):
        return network.apply(params, x, defers=defers, rngs={"params": KEY}, **mode)

    return functools.partial(apply, defers=True), functools.partial(apply, defers=False)


def arguments_of(network, rows, width, *, batch=()):
    random, x = np.random.default_rng([rows, width]), jax.ShapeDtypeStruct((rows, width), "f")

    def draw(array):
        scale = len(array) ** -0.5 if array.ndim == 2 and array is not x else 1.0
        return (scale * random.standard_normal((*batch, *array.shape))).astype("f")

    return jax.tree.map(draw, (jax.eval_shape(functools.partial(network.init, defers=False), KEY, x), x))


def both_passes(function, wanted=(0, 1)):
    def run(*arguments):
        return function(*arguments), jax.grad(lambda *given: jnp.sin(function(*given)).sum(), wanted)(*arguments)

    return run


@settings(max_examples=6)
@given(
    rows=st.integers(1, 210),
    hidden=st.lists(st.integers(6, 130), min_size=1, max_size=3),
    activation=st.sampled_from(sorted(ACTIVATIONS)),
    outputs=st.none() | st.integers(1, 20),
    layer_norm=st.booleans(),
    dropout=st.sampled_from([0.0, 0.1]),
)
@example(rows=517, hidden=[71, 263], activation="silu", outputs=3, layer_norm=True, dropout=0.3)
@example(rows=128, hidden=[64, 64], activation="relu", outputs=2, layer_norm=True, dropout=0.0)
@example(rows=50, hidden=[19, 7], activation="gelu", outputs=None, layer_norm=False, dropout=0.5)
@example(rows=1, hidden=[5], activation="elu", outputs=None, layer_norm=True, dropout=1.0)
@example(rows=97, hidden=[16], activation="leaky_relu", outputs=None, layer_norm=True, dropout=0.1)
def test_outputs_and_gradients_are_those_of_flax(variants, rows, hidden, activation, outputs, layer_norm, dropout):
    network = Network(MLP(hidden=tuple(hidden), activation=activation, layer_norm=layer_norm, dropout=dropout), outputs)
    arguments, (ours, theirs) = arguments_of(network, rows, 11), map(jax.jit, map(both_passes, both_ways(network)))
    expected = theirs(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


NETWORK = Network(MLP(hidden=(19, 11), layer_norm=True, dropout=0.2))


@pytest.mark.parametrize("wanted", [0, 1], ids=["parameters", "inputs"])
def test_the_gradients_of_several_networks_are_one_call_each_way(wanted):
    arguments = arguments_of(NETWORK, 70, 5, batch=(2,))
    ours, theirs = (jax.vmap(both_passes(each, wanted)) for each in both_ways(NETWORK))
    assert calls(lambda *given: ours(*given)[1], *arguments) == (1, 1)
    assert_alike(jax.jit(ours)(*arguments), jax.jit(theirs)(*arguments))


def test_each_call_draws_the_masks_that_flax_does_and_evaluation_none():
    def thrice(network, x, defers):
        return [network(x, defers=defers, train=train) for train in (True, False, True)]

    ours, theirs = (jax.jit(each)(*arguments_of(NETWORK, 9, 5)) for each in both_ways(NETWORK, method=thrice))
    assert_alike(ours, theirs)
    assert not np.allclose(ours[0], ours[2])


def test_nan_and_infinity_go_where_flax_takes_them(variants):
    ours, theirs = map(jax.jit, map(both_passes, both_ways(NETWORK)))
    clean, structure = jax.tree.flatten(arguments_of(NETWORK, 37, 5))
    for place, bad in itertools.product(range(len(clean)), (np.nan, np.inf)):
        arrays = [array.copy() for array in clean]
        arrays[place].flat[-1] = bad
        arguments = structure.unflatten(arrays)
        expected = jax.tree.map(np.isfinite, theirs(*arguments))
        for results in variants(functools.partial(ours, *arguments)):
            jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.isfinite, results), expected)


def test_a_row_of_equal_values_gives_the_shifts(variants):
    network = Network(MLP(hidden=(19,), layer_norm=True), None)
    params, x = arguments_of(network, 4, 5)
    layers, ours = params["params"]["mlp"], jax.jit(both_ways(network)[0])
    layers["Dense_0"]["bias"][:] = 0
    for results in variants(lambda: ours(params, 0 * x)):
        assert_alike(results, np.tile(np.tanh(layers["LayerNorm_0"]["bias"]), (4, 1)))


def test_forward_mode_second_derivatives_and_an_export_are_right():
    network = Network(MLP(hidden=(7, 6), activation="gelu", layer_norm=True, dropout=0.2))
    params, x = arguments_of(network, 6, 3)

    def derivatives(function):
        def loss(params):
            return jnp.square(function(params, x)).sum()

        def directional(params):
            return jax.jvp(loss, (params,), (params,))[1]

        def gradient_norm(params):
            return sum(jnp.square(each).sum() for each in jax.tree.leaves(jax.grad(loss)(params)))

        return jax.value_and_grad(directional)(params), jax.grad(gradient_norm)(params)

    ours, theirs = both_ways(network)
    assert_alike(jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(theirs))())
    exported = jax.export.export(jax.jit(both_passes(ours)))(params, x)
    assert "custom_call @jaxrl" not in exported.mlir_module()
    assert_alike(exported.call(params, x), jax.jit(both_passes(theirs))(params, x))

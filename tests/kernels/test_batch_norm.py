"""The kernels of batch normalisation, beside flax's `BatchNorm` and the equations of renormalisation."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels import batch_norm
from jaxrl.kernels.mlp import ACTIVATIONS
from jaxrl.networks import MLP, BatchNormMLP
from jaxrl.networks.torsos import deferred, dense
from tests.helpers import KEY
from tests.kernels.test_mlp import assert_alike

pytestmark = pytest.mark.usefixtures("native")


def ours(x, scale, bias, running, *, train=True, activation=None):
    statistics = batch_norm.moments(x) if train else running
    return batch_norm.normalize(x, scale, bias, statistics, epsilon=0.1, are_own=train, activation=activation)


def theirs(x, scale, bias, running, *, train=True, activation=None):
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": running[0], "var": running[1]}}
    y, _ = nn.BatchNorm(not train, epsilon=0.1, use_fast_variance=False).apply(variables, x, mutable="batch_stats")
    return getattr(jax.nn, activation)(y) if activation else y


def arguments_of(rows, width, *, batch=()):
    random = np.random.default_rng([rows, width])
    x, (scale, bias, mean, spread) = (
        random.standard_normal(s, "f") for s in [(*batch, rows, width), (4, *batch, width)]
    )
    return 2 * x + 1, scale, bias, [mean, np.exp(spread)]


def both_passes(function, wanted=(0, 1, 2), **mode):
    def run(*arguments):
        gradients = jax.grad(lambda *given: jnp.sin(function(*given, **mode)).sum(), wanted)(*arguments)
        return function(*arguments, **mode), gradients

    return run


def calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return [text.count(f"@jaxrl_{name}") for name in ("batch_norm_forward", "batch_norm_backward", "mlp_backward")]


@settings(max_examples=6)
@given(
    rows=st.integers(4, 300),
    width=st.integers(1, 140),
    train=st.booleans(),
    activation=st.sampled_from([None, *sorted(ACTIVATIONS)]),
)
@example(rows=517, width=263, train=True, activation="relu")
@example(rows=300, width=131, train=True, activation=None)
@example(rows=21, width=19, train=True, activation="gelu")
@example(rows=1, width=3, train=False, activation="silu")
def test_outputs_and_gradients_are_those_of_flax(variants, rows, width, train, activation):
    arguments = arguments_of(rows, width)
    run, plain = (jax.jit(both_passes(each, train=train, activation=activation)) for each in (ours, theirs))
    for results in variants(lambda: run(*arguments)):
        assert_alike(results, plain(*arguments))


def test_a_small_variance_survives_a_large_mean(variants):
    x = arguments_of(100, 19)[0] + np.float32(1e4)
    for results in variants(lambda: jax.jit(batch_norm.moments)(x)):
        assert_alike(results, [x.mean(0, float).astype("f"), x.var(0, float).astype("f")])


@pytest.mark.parametrize("train", [True, False])
def test_nan_goes_where_flax_takes_it(variants, train):
    run, plain = (jax.jit(both_passes(each, train=train, activation="tanh")) for each in (ours, theirs))
    clean, structure = jax.tree.flatten(arguments_of(11, 5))
    for place, index in itertools.product(range(len(clean)), (0, -1)):
        arrays = [array.copy() for array in clean]
        arrays[place].flat[index] = np.nan
        arguments = structure.unflatten(arrays)
        expected = jax.tree.map(np.isfinite, plain(*arguments))
        for results in variants(functools.partial(run, *arguments)):
            jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.isfinite, results), expected)


def test_several_networks_are_one_call_each_way():
    arguments = arguments_of(9, 5, batch=(2,))
    assert calls(lambda *given: jax.vmap(both_passes(ours))(*given)[1], *arguments) == [1, 1, 0]
    assert_alike(*(jax.jit(jax.vmap(both_passes(each)))(*arguments) for each in (ours, theirs)))


def test_other_derivatives_and_an_export_are_right():
    arguments = x, *others = arguments_of(6, 3)

    def derivatives(function):
        def loss(x):
            return jnp.sin(function(x, *others, activation="gelu")).sum()

        of_statistics = both_passes(function, 3, train=False)(*arguments)
        return jax.jvp(loss, (x,), (x * x,)), jax.grad(lambda x: loss(x - jax.grad(loss)(x)))(x), of_statistics

    assert_alike(jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(theirs))())
    exported = jax.export.export(jax.jit(both_passes(ours)))(*arguments)
    assert "custom_call @jaxrl" not in exported.mlir_module()
    assert_alike(exported.call(*arguments), jax.jit(both_passes(theirs))(*arguments))


class Network(nn.Module):
    mlp: nn.Module

    @nn.compact
    def __call__(self, x, train):
        features = deferred(self.mlp, x, train=train) if isinstance(self.mlp, MLP) else self.mlp(x, train)
        return dense(3, gain=None)(features)


class FlaxBatchNormMLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.99, epsilon=1e-3)
        x = norm()(x)
        x = nn.Dense(7, use_bias=False)(x)
        return nn.tanh(norm()(x))


class BatchRenorm(nn.Module):
    """Algorithm 1 of Ioffe (2017), past the warm-up."""

    @nn.compact
    def __call__(self, x, train):
        shape = x.shape[1:]
        mean, variance = (self.variable("batch_stats", name, jnp.zeros, shape) for name in ("mean", "var"))
        self.variable("batch_stats", "steps", jnp.int32, 0)
        std, own_std = jnp.sqrt(variance.value + 1e-3), jnp.sqrt(x.var(0) + 1e-3)
        y = (x - mean.value) / std
        if train:
            r, d = jax.lax.stop_gradient((jnp.clip(own_std / std, 1 / 3, 3), jnp.clip(y.mean(0), -5, 5)))
            y = (x - x.mean(0)) / own_std * r + d
            mean.value = mean.value + 0.01 * (x.mean(0) - mean.value)
            variance.value = variance.value + 0.01 * (x.var(0) - variance.value)
        return y * self.param("scale", nn.initializers.ones, shape) + self.param("bias", nn.initializers.zeros, shape)


class PaperRenormMLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = BatchRenorm()(x, train)
        x = nn.Dense(7)(x)
        return BatchRenorm()(nn.tanh(x), train)


@pytest.mark.parametrize(
    ("mlp", "reference"),
    [(BatchNormMLP(hidden=(7,)), FlaxBatchNormMLP()), (MLP(hidden=(7,), batch_renorm=True), PaperRenormMLP())],
    ids=["norm", "renorm"],
)
def test_a_network_is_native_throughout_and_stores_and_gives_what_its_reference_does(mlp, reference):
    random, x = np.random.default_rng(0), arguments_of(20, 5)[0]
    shapes = [jax.eval_shape(functools.partial(Network(each).init, train=False), KEY, x) for each in (mlp, reference)]
    assert shapes[0] == shapes[1]
    variables = jax.tree.map(
        lambda s: random.uniform(0.01, 1, s.shape).astype("f") if s.ndim else np.int32(100_000), shapes[0]
    )

    def run(torso):
        def loss(params, train):
            y, changed = Network(torso).apply(variables | {"params": params}, x, train, mutable="batch_stats")
            return jnp.sin(y).sum(), changed

        return [jax.value_and_grad(loss, has_aux=True)(variables["params"], train) for train in (True, False)]

    def flattened(results):
        """Some gradients are 0 but for rounding, so each is judged on the scale of all."""
        return [(aux, np.concatenate([*map(np.ravel, jax.tree.leaves(grads))])) for aux, grads in results]

    assert calls(lambda: run(mlp)) == [4, 4, 4]
    assert_alike(flattened(jax.jit(lambda: run(mlp))()), flattened(jax.jit(lambda: run(reference))()))

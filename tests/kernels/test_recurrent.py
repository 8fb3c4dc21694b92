"""The recurrent kernels beside a scan over the textbook's equations, and beside the flax cells."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from jax.nn import sigmoid

import jaxrl
from jaxrl.kernels import library
from jaxrl.kernels.recurrent import unroll
from jaxrl.networks.recurrent import History
from tests.helpers import KEY
from tests.kernels.test_mlp import assert_alike

pytestmark = pytest.mark.usefixtures("native")
both_cells = pytest.mark.parametrize("gates", [3, 4], ids=["gru", "lstm"])


def plain(projected, first, weights, biases, states):
    def step(states, given):
        states = [jnp.where(given[1][:, None], 0.0, state) for state in states]
        x, y = (jnp.split(each, 2 + len(states), -1) for each in (given[0], states[-1] @ weights + biases))
        if len(states) == 1:
            update = sigmoid(x[1] + y[1])
            return ([(1 - update) * jnp.tanh(x[2] + sigmoid(x[0] + y[0]) * y[2]) + update * states[0]],) * 2
        cell = sigmoid(x[1] + y[1]) * states[0] + sigmoid(x[0] + y[0]) * jnp.tanh(x[2] + y[2])
        return ([cell, sigmoid(x[3] + y[3]) * jnp.tanh(cell)],) * 2

    return jax.lax.scan(step, states, (projected, first))[1]


def sequences(gates, steps, rows, size, *, batch=()):
    random = np.random.default_rng([gates, steps, rows, size])

    def normal(*shape, scale=1.0):
        return (scale * random.standard_normal((*batch, *shape))).astype("f")

    parameters = normal(size, gates * size, scale=size**-0.5), normal(gates * size)
    states = [normal(rows, size) for _ in range(gates - 2)]
    return normal(steps, rows, gates * size), normal(steps, rows) > 0.8, *parameters, states


def loss_of(function):
    return lambda *arguments: sum(jnp.sin(states + 1).sum() for states in function(*arguments))


def both_passes(function, wanted=(0, 2, 3, 4)):
    return lambda *arguments: (function(*arguments), jax.grad(loss_of(function), wanted)(*arguments))


def calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return [text.count(f"@jaxrl_{name}") for name in ("recurrent_forward", "recurrent_backward", "mlp_backward")]


@settings(max_examples=4)
@given(gates=st.integers(3, 4), steps=st.integers(1, 9), rows=st.integers(1, 40), size=st.integers(1, 90))
@example(gates=3, steps=16, rows=16, size=64)
@example(gates=4, steps=5, rows=35, size=83)
@example(gates=3, steps=1, rows=203, size=5)
@example(gates=4, steps=3, rows=101, size=1)
def test_states_and_gradients_are_those_of_plain_jax(variants, gates, steps, rows, size):
    arguments, ours = sequences(gates, steps, rows, size), jax.jit(both_passes(unroll))
    expected = jax.jit(both_passes(plain))(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


@both_cells
def test_nan_goes_where_plain_jax_takes_it_and_a_reset_clears_it(variants, gates):
    ours, theirs = jax.jit(both_passes(unroll)), jax.jit(both_passes(plain))
    projected, first, *others = sequences(gates, 4, 3, 5)
    first[:] = np.arange(4)[:, None] == [0, 2, 9]
    clean, structure = jax.tree.flatten((projected, first, *others))
    for place, index in itertools.product([0, *range(2, len(clean))], (0, 5, -1)):
        arrays = [array.copy() for array in clean]
        arrays[place].flat[index] = np.nan
        arguments = structure.unflatten(arrays)
        expected = jax.tree.map(np.isfinite, theirs(*arguments))
        for results in variants(functools.partial(ours, *arguments)):
            jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.isfinite, results), expected)


@pytest.mark.parametrize(
    ("gates", "axes", "wanted", "expected"),
    [(4, 0, 2, [1, 1, 1]), (3, (None, None, 0, 0, None), 4, [1, 1, 0]), (4, (0, 0, None, None, 0), (0, 2, 3), [0] * 3)],
)
def test_a_vmap_over_weights_is_one_call_each_way_and_another_is_plain(gates, axes, wanted, expected):
    whole = zip(sequences(gates, 3, 5, 7, batch=(2,)), np.broadcast_to(axes, 5), strict=True)
    arguments = [jax.tree.map(lambda x: x[0], each) if axis is None else each for each, axis in whole]
    ours, theirs = (jax.vmap(jax.grad(loss_of(each), wanted), axes) for each in (unroll, plain))
    assert calls(ours, *arguments) == expected
    assert_alike(jax.jit(ours)(*arguments), jax.jit(theirs)(*arguments))


@both_cells
def test_forward_mode_second_derivatives_and_an_export_are_right(gates):
    arguments = projected, first, weights, biases, states = sequences(gates, 3, 2, 3)

    def derivatives(function):
        def loss(weights):
            return loss_of(function)(projected, first, weights, biases, states)

        def after_a_step(weights):
            return loss(weights - 0.1 * jax.grad(loss)(weights))

        return jax.jvp(loss, (weights,), (weights,)), jax.grad(after_a_step)(weights)

    assert_alike(jax.jit(lambda: derivatives(unroll))(), jax.jit(lambda: derivatives(plain))())
    exported = jax.export.export(jax.jit(both_passes(unroll)))(*arguments)
    assert "custom_call @jaxrl" not in exported.mlir_module()
    assert_alike(exported.call(*arguments), jax.jit(both_passes(plain))(*arguments))


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_model_gives_the_same_on_both_paths_after_a_burn_in(memory, monkeypatch):
    model = jaxrl.PPO(memory=memory, memory_size=5, hidden=(6,)).models(jaxrl.make("CartPole-v1").spec)["critic"]
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: (model.init_params(KEY), model.initial_state(3), jnp.zeros((6, 3, 4))))
    params, state, obs = jax.tree.map(lambda x: random.standard_normal(x.shape).astype("f"), shapes)
    times, padding = np.arange(6)[:, None], np.array([-1, 1, 2])
    history = History(
        obs=obs,
        previous=obs[..., :0],
        first=times == padding,
        states={"critic": (state,)},
        skipped=times[:2] < padding,
        burn_in=2,
    )

    def lower():
        return jax.jit(jax.value_and_grad(lambda params: jnp.sin(model.run(params, history)).sum())).lower(params)

    ours = lower()
    monkeypatch.setattr(library, "status", lambda: library.Status(False, "off"))
    theirs = lower()
    assert [each.as_text().count("@jaxrl_recurrent") for each in (ours, theirs)] == [3, 0]
    assert_alike(ours.compile()(params), theirs.compile()(params))

"""The Adam kernel beside optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels.adam import native_step, plain_step

pytestmark = pytest.mark.usefixtures("native")


def with_optax(optimizer, params, state, grads, rate, max_norm):
    clip = optax.identity() if max_norm is None else optax.clip_by_global_norm(max_norm)
    updates, state = optimizer(rate).update(clip.update(grads, clip.init(params))[0], state)
    return optax.apply_updates(params, updates), state, optax.tree.norm(grads)


def problem(shapes, count=0, batch=()):
    random = np.random.default_rng(len(shapes))
    params, grads, mu, nu = ([random.normal(size=(*batch, *s)).astype("f") for s in shapes] for _ in range(4))
    moments = optax.ScaleByAdamState(np.full(batch, count, np.int32), mu, [np.square(x) for x in nu])
    return params, (moments, optax.EmptyState()), grads


def assert_alike(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5 if b.dtype.kind == "f" else 0, atol=1e-6, strict=True)


@settings(max_examples=10)
@given(
    shapes=st.lists(st.lists(st.integers(1, 37), max_size=2), min_size=1, max_size=3),
    count=st.sampled_from([0, 3, 10**4, 2**31 - 1]),
    max_norm=st.sampled_from([None, 0.5, 1e6]),
    own=st.sampled_from([{}, {"b1": 0.5, "b2": 0.9, "eps": 0.1}]),
)
@example(shapes=[[301, 257], [3], []], count=5, max_norm=0.5, own={})
def test_a_step_is_that_of_optax(variants, shapes, count, max_norm, own):
    optimizer, arguments = functools.partial(optax.adam, **own), (*problem(shapes, count), jnp.float32(0.01), max_norm)
    ours = jax.jit(functools.partial(native_step, optimizer))
    expected = jax.jit(functools.partial(with_optax, optimizer))(*arguments)
    for results in variants(lambda: ours(*arguments)):
        assert_alike(results, expected)


def test_each_part_steps_as_optax_does_at_its_own_rate(variants):
    arguments, rate = problem([(5, 7), (3,)], count=2), jnp.float32(0.01)
    expected = [with_optax(optax.adam, *arguments, factor * rate, 0.5)[0][i] for i, factor in enumerate([1, 5])]
    ours = jax.jit(functools.partial(native_step, optax.adam))
    for weights, _, _ in variants(lambda: ours(*arguments, rate, 0.5, [1.0, 5.0])):
        assert_alike(weights, expected)
    assert_alike(plain_step(optax.adam(rate), *arguments, 0.5, [1.0, 5.0])[0], expected)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_a_gradient_that_is_not_finite_shows_in_the_norm_and_the_weights(variants, max_norm):
    ours = jax.jit(functools.partial(native_step, optax.adam))
    for bad in (np.nan, np.inf, -np.inf):
        params, state, grads = problem([(5, 7), (3,)])
        grads[0][-1, -1] = bad
        for weights, _, norm in variants(functools.partial(ours, params, state, grads, jnp.float32(0.01), max_norm)):
            np.testing.assert_array_equal(norm, np.abs(bad))
            assert np.isnan(weights[0][-1, -1])


def test_members_of_a_sweep_are_clipped_apart_and_derivatives_pass_through():
    def swept(step):
        def run(rates, *state):
            return jax.vmap(lambda rate, *own: step(optax.adam, *own, rate, 0.5))(rates, *state)

        return jax.jit(
            lambda rates, *state: (run(rates, *state), jax.grad(lambda r: run(r, *state)[0][0].sum())(rates))
        )

    arguments = np.array([0.1, 0.01, 0.0], "f"), *problem([(4, 3), (3,)], batch=(3,))
    assert "@jaxrl_adam" in swept(native_step).lower(*arguments).as_text()
    assert_alike(swept(native_step)(*arguments), swept(with_optax)(*arguments))


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (optax.adamw, "float32"),
        (functools.partial(optax.adam, nesterov=True), "float32"),
        (functools.partial(optax.adam, mu_dtype="bfloat16"), "float32"),
        (optax.adam, "bfloat16"),
    ],
)
def test_other_optimisers_and_dtypes_are_left_to_optax(optimizer, dtype):
    params = jnp.ones(3, dtype)
    assert native_step(optimizer, params, optimizer(1.0).init(params), params, jnp.float32(1), None) is None

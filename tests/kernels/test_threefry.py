"""The random numbers beside JAX's own."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings, strategies as st

from jaxrl.kernels.threefry import with_native_draws
from tests.helpers import assert_identical

pytestmark = pytest.mark.usefixtures("native")
SHAPES = st.lists(st.integers(1, 19), max_size=2).map(tuple)


@settings(max_examples=6)
@given(seed=st.integers(0, 2**31 - 1), keys=SHAPES, shape=SHAPES)
@example(seed=1, keys=(7,), shape=(3001,))
def test_splits_and_bits_are_jaxs_own(variants, seed, keys, shape):
    def draw(key):
        each = jax.vmap(lambda key: jax.random.bits(key, shape, jnp.uint32))(jax.random.split(key, keys).ravel())
        return each, jax.random.key_data(jax.vmap(lambda key: jax.random.split(key, shape))(jax.random.split(key)))

    ours, key = jax.jit(with_native_draws(draw)), jax.random.key(seed)
    for results in variants(lambda: ours(key)):
        assert_identical(results, jax.jit(draw)(key))


def test_draws_within_loops_branches_and_calls_are_replaced():
    def draw(key):
        def step(key, flag):
            key, own = jax.random.split(key)
            return key, jax.lax.cond(flag, lambda: jax.random.randint(own, (), 0, 99), lambda: jnp.int32(-1))

        return jax.lax.scan(step, key, jnp.array([True, False, True]))

    ours, key = jax.jit(with_native_draws(draw)), jax.random.key(3)
    constant = str(0x1BD11BDA)  # Of Threefry's key schedule.
    assert constant in jax.jit(draw).lower(key).as_text()
    assert constant not in ours.lower(key).as_text()
    assert_identical(ours(key), jax.jit(draw)(key))


@pytest.mark.parametrize(
    ("implementation", "dtype", "size", "is_partitionable"),
    [
        ("rbg", "uint32", 3, True),
        ("threefry2x32", "uint8", 3, True),
        ("threefry2x32", "uint32", 0, True),
        ("threefry2x32", "uint32", 3, False),
    ],
)
def test_other_generators_and_widths_are_left_alone(implementation, dtype, size, is_partitionable):
    def draw(key):
        with jax.threefry_partitionable(is_partitionable):
            return jax.random.bits(key, (size,), dtype)

    key = jax.random.key(5, impl=implementation)
    assert_identical(jax.jit(with_native_draws(draw))(key), jax.jit(draw)(key))

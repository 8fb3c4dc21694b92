"""Which programs are compiled quickly."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxrl.accel import compiler_options


@pytest.mark.parametrize(
    ("function", "size", "options"),
    [
        (jnp.tanh, 100, compiler_options.FOR_SMALL_NETWORKS),
        (jnp.tanh, 10_000, compiler_options.FOR_MEDIUM_NETWORKS),
        (jnp.tanh, 10**6, compiler_options.FOR_SPEED),
        (lambda x: x.at[jnp.arange(2)].set(1.0), 10**6, compiler_options.FOR_SMALL_NETWORKS),
        (lambda x: functools.reduce(lambda x, _: jax.lax.sin(x), range(6000), x), 1, compiler_options.FOR_SPEED),
    ],
    ids=["small", "medium", "long loops", "a few rows of a buffer", "many equations"],
)
def test_the_options_follow_the_size_of_the_operations(function, size, options):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((size,), jnp.float32)).jaxpr
    assert compiler_options.for_repeated_calls(jaxpr) == options

import jax
import jax.numpy as jnp
import pytest

from jaxrl.accel import hoisting
from tests.helpers import KEY, assert_identical


@pytest.mark.parametrize(("length", "max_bytes", "is_hoisted"), [(5, 1000, True), (5, 10, False), (67, 10**4, True)])
def test_a_scan_draws_its_noise_ahead_and_gives_the_same_results(length, max_bytes, is_hoisted):
    def run(scan, scale):
        def step(total, inputs):
            noise = 2 * scale * jax.random.randint(inputs["key"], (3,), 0, 100)
            return total * inputs["factor"] + noise, (total, noise, inputs["key"], 1)

        return scan(step, jnp.zeros(3, jnp.int32), {"key": jax.random.split(KEY, length), "factor": jnp.arange(length)})

    def ours(scale):
        return run(lambda *given: hoisting.scan(*given, max_bytes=max_bytes), scale)

    assert_identical(jax.jit(ours)(3), jax.jit(lambda scale: run(jax.lax.scan, scale))(3))
    (loop,) = (equation for equation in jax.make_jaxpr(ours)(3).eqns if equation.primitive.name == "scan")
    assert ("randint" not in str(loop)) == is_hoisted


def test_effects_stay_in_the_loop_and_in_order():
    seen = []

    def step(total, x):
        for value in (7, x, total):
            jax.debug.callback(lambda value: seen.append(int(value)), value, ordered=True)
        return total + x, None

    jax.jit(lambda: hoisting.scan(step, 10, jnp.array([1, 2]), max_bytes=1000)[0])().block_until_ready()
    jax.effects_barrier()
    assert seen == [7, 1, 10, 7, 2, 11]


def test_callbacks_and_draws_that_need_much_room_stay_in_the_loop():
    def step(total, key):
        word = jax.pure_callback(lambda words: words[0], jax.ShapeDtypeStruct((), "uint32"), jax.random.key_data(key))
        return total, (word, jax.random.choice(key, 4096, (2,), replace=False))

    program = jax.make_jaxpr(lambda keys: hoisting.scan(step, 0, keys, max_bytes=1000))(jax.random.split(KEY, 5))
    outside = "".join(str(equation) for equation in program.eqns if equation.primitive.name != "scan")
    assert "sort[" in str(program)
    assert "sort[" not in outside


def test_a_weakly_typed_carry_is_promoted():
    total, _ = hoisting.scan(lambda total, x: ((total + 1) * x, None), 0, jnp.array([0.5, 0.5]), max_bytes=1000)
    assert total == 0.75


def test_values_are_concrete_without_jit():
    with jax.disable_jit():
        assert hoisting.scan(lambda total, x: (total + int(x), None), 0, jnp.arange(4), max_bytes=1000)[0] == 6

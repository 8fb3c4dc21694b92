import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import replay
from jaxrl.core.counter import Counter
from tests.helpers import KEY, close
from tests.replay.test_buffers import EXACT, draw, prioritize, scan_copies

BUFFER = replay.ReservoirBuffer(capacity=4, sampler=EXACT)
add = jax.jit(lambda state, items: BUFFER.add(KEY, state, items))


@pytest.mark.parametrize("at_once", [1, 5, 20])
def test_after_k_items_each_is_held_with_the_same_chance(at_once):
    def held(key):
        batches = jax.random.split(key, 20 // at_once), jnp.arange(20).reshape(-1, at_once)
        state, _ = jax.lax.scan(lambda s, x: (BUFFER.add(x[0], s, x[1]), None), BUFFER.init(0), batches)
        return jnp.bincount(BUFFER.sample(key, state, batch_size=64).data, length=20) > 0

    each = jax.jit(jax.vmap(held))(jax.random.split(KEY, 4000))
    assert (each.sum(1) == 4).all()
    close(each.mean(0), np.full(20, 0.2), 0.02)


def test_priorities_apply_to_an_item_until_it_is_replaced():
    assert not draw(BUFFER, BUFFER.init(0)).valid.any()
    state = add(BUFFER.init(0), jnp.arange(2))
    state = prioritize(BUFFER, state, np.arange(3), np.array([3.0, 1.0, 50.0]))
    close(draw(BUFFER, state).data.mean(), 0.25, 0.02)
    state = add(state, jnp.arange(2, 4000))
    sample = draw(BUFFER, prioritize(BUFFER, state, np.arange(2), np.zeros(2)))
    assert len(set(sample.data.tolist())) == 4
    assert sample.data.min() > 1


def test_the_chance_stays_small_past_2_to_the_32_items():
    state = add(BUFFER.init(0), jnp.zeros(4, int))
    state = state.replace(ring=state.ring.replace(seen=Counter.of(2**32 - 1)))
    for _ in range(2):
        state = add(state, jnp.ones(100, int))
    assert not draw(BUFFER, state).data.any()


def test_no_step_of_a_scan_copies_it():
    buffer = BUFFER.replace(capacity=2**18)

    def step(state, key):
        state = buffer.add(key, state, jax.random.normal(key, (8,)))
        sample = buffer.sample(key, state, batch_size=16)
        return buffer.update_priorities(state, sample.ids, jnp.abs(sample.data)), sample.data

    assert scan_copies(step, lambda: buffer.init(0.0), mapped=False) == []

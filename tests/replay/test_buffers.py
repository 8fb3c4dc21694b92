"""The contract of every buffer with every sampler, and what is special to the item buffer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxrl
from jaxrl import replay, schedules
from tests.helpers import KEY, close, large_copies

EXACT = replay.Prioritized(alpha=1.0, beta=1.0, epsilon=0.0)


class Items:
    """Each kind of buffer, seen as a store of numbers."""

    make = replay.Buffer

    @staticmethod
    def init(buffer):
        return buffer.init({"x": 0.0, "more": jnp.zeros(3, jnp.uint8)})

    @staticmethod
    def add(buffer, state, numbers):
        return buffer.add(state, {"x": numbers, "more": jnp.zeros((len(numbers), 3), jnp.uint8)})

    @staticmethod
    def numbers(sample):
        return sample.data["x"]


class Steps:
    make = replay.TransitionBuffer

    @staticmethod
    def init(buffer):
        return buffer.init(obs=0.0, action=0)

    @staticmethod
    def add(buffer, state, numbers):
        obs = numbers[:, None]
        flags = {"terminated": obs < 0, "truncated": obs < 0}
        return buffer.add(
            state, jaxrl.Rollout(obs=obs, actions=obs.astype(int), rewards=obs, next_obs=obs + 1, **flags)
        )

    @staticmethod
    def numbers(sample):
        return sample.data.obs


class Windows(Steps):
    make = functools.partial(replay.SequenceBuffer, length=1)

    @staticmethod
    def numbers(sample):
        return sample.data.obs[0]


KINDS = pytest.mark.parametrize("kind", [Items, Steps, Windows])
SAMPLERS = pytest.mark.parametrize("sampler", [replay.Uniform(), EXACT], ids=["uniform", "prioritized"])
add = jax.jit(lambda kind, buffer, state, numbers: kind.add(buffer, state, numbers), static_argnums=0)
draw = jax.jit(lambda buffer, state: buffer.sample(KEY, state, batch_size=8000))
prioritize = jax.jit(lambda buffer, state, ids, priorities: buffer.update_priorities(state, ids, priorities))


def filled(kind, sampler, count, state=None, start=0):
    buffer = kind.make(capacity=4, sampler=sampler)
    state = kind.init(buffer) if state is None else state
    for number in range(start, start + count):
        state = add(kind, buffer, state, np.array([number], "f"))
    return buffer, state


def shares(kind, buffer, state):
    return np.bincount(np.asarray(kind.numbers(draw(buffer, state)), int)) / 8000


@KINDS
@SAMPLERS
class TestEveryBuffer:
    def test_an_empty_one_gives_invalid_samples_of_weight_zero(self, kind, sampler):
        buffer, state = filled(kind, sampler, 0)
        sample = draw(buffer, state)
        assert buffer.size(state) == 0
        assert not sample.valid.any()
        assert not sample.weights.any()
        assert not draw(buffer, prioritize(buffer, state, sample.ids, np.ones(8000))).valid.any()

    @pytest.mark.parametrize(("count", "expected"), [(2, [0.5] * 2), (4, [0.25] * 4), (6, [0, 0] + [0.25] * 4)])
    def test_the_latest_items_are_drawn_evenly(self, kind, sampler, count, expected):
        buffer, state = filled(kind, sampler, count)
        sample = draw(buffer, state)
        close(shares(kind, buffer, state), expected, 0.02)
        assert buffer.size(state) == min(count, 4)
        assert sample.valid.all()
        assert (sample.weights == 1).all()
        assert (sample.ids == kind.numbers(sample)).all()

    def test_adding_more_than_fits_is_an_error_with_both_sizes(self, kind, sampler):
        with pytest.raises(ValueError, match=r"\b5\b.*capacity.* 4"):
            kind.add(*filled(kind, sampler, 0), jnp.zeros(5))

    @pytest.mark.parametrize("mapped", [False, True], ids=["alone", "vmapped"])
    def test_no_step_of_a_scan_copies_it(self, kind, sampler, mapped):
        buffer = kind.make(capacity=2**18, sampler=sampler)

        def step(state, key):
            state = kind.add(buffer, state, jax.random.normal(key, (8,)))
            sample = buffer.sample(key, state, batch_size=16)
            return buffer.update_priorities(state, sample.ids, jnp.abs(kind.numbers(sample))), sample.data

        assert scan_copies(step, lambda: kind.init(buffer), mapped) == []


def scan_copies(step, init, mapped):
    def loop(state):
        return jax.lax.scan(step, state, jax.random.split(KEY, 5))

    state = jax.eval_shape(jax.vmap(init, axis_size=3) if mapped else init)
    return large_copies(jax.jit(jax.vmap(loop) if mapped else loop, donate_argnums=0).lower(state), 2**18)


def test_the_search_for_copies_finds_one_that_is_there():
    buffer = replay.Buffer(capacity=2**18)

    def step(state, key):
        return jax.lax.cond(buffer.size(state) < 9, lambda: Items.add(buffer, state, jnp.ones(8)), lambda: state), None

    assert scan_copies(step, lambda: Items.init(buffer), mapped=True)


@KINDS
class TestPriorities:
    def test_items_are_drawn_in_proportion_and_weighted_against_it(self, kind):
        buffer, state = filled(kind, EXACT, 3)
        state = prioritize(buffer, state, np.arange(3), np.array([1.0, 0.5, 0.5]))
        close(shares(kind, buffer, state), [0.5, 0.25, 0.25], 0.02)
        sample = draw(buffer, state)
        close(sample.weights, np.where(sample.ids == 0, 0.5, 1.0))

    def test_alpha_epsilon_and_a_scheduled_beta_follow_the_paper(self, kind):
        sampler = replay.Prioritized(alpha=0.5, beta=schedules.Linear(start=0.4, end=1.0), epsilon=1.0)
        buffer, state = filled(kind, sampler, 2)
        state = prioritize(buffer, state, np.arange(2), np.array([0.0, 8.0]))
        sample = buffer.sample(KEY, state, batch_size=8000, progress=0.5)
        close(sample.ids.mean(), 0.75, 0.01)
        close(sample.weights, np.where(sample.ids == 0, 1.0, 3**-0.7))
        with pytest.raises(ValueError, match="progress="):
            buffer.sample(KEY, state, batch_size=1)

    def test_a_new_item_gets_the_largest_priority_so_far(self, kind):
        buffer, state = filled(kind, EXACT, 1)
        for priority in (4.0, 1.0):
            state = prioritize(buffer, state, np.array([0]), np.array([priority]))
        close(shares(kind, *filled(kind, EXACT, 1, state, start=1)), [0.2, 0.8], 0.02)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0, 3e38])
    def test_a_bad_priority_is_dropped_and_counted_while_the_others_apply(self, kind, bad):
        buffer, state = filled(kind, EXACT, 3)
        state = prioritize(buffer, state, np.arange(3), np.array([3.0, bad, 0.0]))
        assert buffer.rejected_priorities(state) == 1
        close(shares(kind, *filled(kind, EXACT, 1, state, start=3)), [3 / 7, 1 / 7, 0, 3 / 7], 0.02)

    def test_an_update_for_an_overwritten_or_unwritten_item_is_dropped(self, kind):
        buffer, state = filled(kind, EXACT, 6)
        state = prioritize(buffer, state, np.array([0, 1, 6, -1, 5]), np.array([50.0, 50.0, 50.0, 50.0, 2.0]))
        close(shares(kind, *filled(kind, EXACT, 1, state, start=6)), [0, 0, 0, 1 / 6, 1 / 6, 2 / 6, 2 / 6], 0.02)


def test_ids_wrap_round_without_losing_items():
    buffer, state = filled(Items, EXACT, 0)
    state = state.replace(ring=state.ring.replace(oldest=jnp.array([state.ring.period - 4], jnp.int32)))
    _, state = filled(Items, EXACT, 6, state)
    sample = draw(buffer, state)
    assert set(sample.ids.tolist()) == {2**30 - 2, 2**30 - 1, 0, 1}
    state = prioritize(buffer, state, sample.ids, Items.numbers(sample))
    close(shares(Items, buffer, state), np.array([0, 0, 2, 3, 4, 5]) / 14, 0.02)


@SAMPLERS
@given(sizes=st.lists(st.sampled_from([1, 3, 7]), min_size=1, max_size=8))
def test_the_item_buffer_holds_what_a_list_would(sampler, sizes):
    buffer = replay.Buffer(capacity=7, sampler=sampler)
    state, plain = Items.init(buffer), []
    for size in sizes:
        state = add(Items, buffer, state, np.arange(len(plain), len(plain) + size, dtype="f"))
        plain += range(len(plain), len(plain) + size)
    assert set(Items.numbers(draw(buffer, state)).tolist()) == set(plain[-7:])


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"x": np.zeros((2, 4), "f")}, r"items\['x'\] has shape \(2, 4\)"),
        ({"x": np.zeros((2, 3), int)}, r"items\['x'\] .* dtype int32"),
        ({"y": np.zeros((2, 3), "f")}, "'y'.*'x'"),
        ({"x": np.zeros(3, "f")}, r"items\['x'\] has shape \(3,\)"),
    ],
)
def test_an_item_that_does_not_fit_is_named(items, message):
    buffer = replay.Buffer(capacity=8)
    with pytest.raises(ValueError, match=message):
        buffer.add(buffer.init({"x": np.zeros(3)}), items)


@pytest.mark.parametrize("stored", [3, 4, 7, 12])
def test_without_replacement_each_item_is_as_likely_in_each_place_and_none_comes_twice(stored):
    buffer = replay.Buffer(capacity=8, sampler=replay.WithoutReplacement())
    state = Items.init(buffer)
    for number in range(stored):
        state = Items.add(buffer, state, jnp.array([float(number)]))
    drawn = jax.jit(jax.vmap(lambda key: buffer.sample(key, state, 4)))(jax.random.split(KEY, 4000))
    numbers = np.where(drawn.valid, Items.numbers(drawn), -1)
    assert (drawn.valid.sum(1) == min(stored, 4)).all()
    assert (np.diff(np.sort(numbers)) > 0).all()
    kept = np.arange(stored)[-8:]
    close((numbers[..., None] == kept).mean(0), np.full((4, len(kept)), 1 / max(len(kept), 4)), 0.025)

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl import replay
from tests.helpers import KEY


def orders(size, count):
    shuffle = jax.vmap(lambda key: replay.minibatches(key, np.arange(size), batch_size=size)[0])
    return np.asarray(jax.jit(shuffle)(jax.random.split(KEY, count)))


@pytest.mark.parametrize("size", [1, 2, 65, 128, 1000, 8192])
def test_an_epoch_holds_each_item_once(size):
    assert (np.sort(orders(size, 8)) == np.arange(size)).all()


@pytest.mark.parametrize("size", [5, 65, 128, 300])
def test_positions_and_neighbours_are_uniform(size):
    drawn = orders(size, 20 * size)
    positions = np.stack([np.bincount(column, minlength=size) for column in drawn.T])
    # Rows and columns both have fixed sums, which takes away degrees of freedom and scales the statistic.
    statistic = stats.chisquare(positions.ravel()).statistic * (size - 1) / size
    assert 1e-3 < stats.chi2.sf(statistic, (size - 1) ** 2) < 1 - 1e-3
    for distance in (1, size // 2):
        gaps = (drawn[:, distance:] - drawn[:, :-distance]) % size
        assert stats.chisquare(np.bincount(gaps.ravel())[1:]).pvalue > 1e-3


def test_leaves_stay_paired_and_sequences_stay_whole():
    data = {"id": np.arange(6), "sequence": np.arange(24).reshape(6, 4)}
    batches = replay.minibatches(KEY, data, batch_size=2)
    assert batches["sequence"].shape == (3, 2, 4)
    assert (batches["sequence"] == 4 * batches["id"][..., None] + np.arange(4)).all()


def test_a_remainder_is_dropped_only_on_request():
    with pytest.raises(ValueError, match="batch_size 3 does not divide the 7 items"):
        replay.minibatches(KEY, np.arange(7), batch_size=3)
    assert len(np.unique(replay.minibatches(KEY, np.arange(7), batch_size=3, drop_remainder=True))) == 6


def test_leaves_of_different_lengths_are_named():
    with pytest.raises(ValueError, match=r"data\['b'\] has shape \(3,\) but data\['a'\] has \(4,\)"):
        replay.minibatches(KEY, {"a": np.zeros(4), "b": np.zeros(3)}, batch_size=1)


def test_time_first_sequences_stay_whole():
    data = np.arange(6) + 10 * np.arange(3)[:, None]
    batches = replay.minibatches(KEY, data, 2, axis=1)
    assert batches.shape == (3, 3, 2)
    assert sorted(batches.swapaxes(1, 2).reshape(6, 3).tolist()) == data.T.tolist()

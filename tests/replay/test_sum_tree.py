import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxrl.replay import sum_tree
from tests.helpers import KEY, close

update, find = jax.jit(sum_tree.update), jax.jit(sum_tree.find)


def tree_of(*leaves):
    return update(sum_tree.init(len(leaves)), np.arange(len(leaves)), np.array(leaves, "f"))


@pytest.mark.parametrize("capacity", [1, 2, 4, 5, 16, 17, 100])
@given(seed=st.integers(0, 2**32 - 1))
def test_the_tree_behaves_like_a_plain_array(capacity, seed):
    rng, tree, plain = np.random.default_rng(seed), sum_tree.init(capacity), np.zeros(capacity)
    for _ in range(4):
        indices, values = rng.integers(-1, capacity + 2, 8), rng.choice([0, 0, 1, 2, 7, -1, np.nan, np.inf], 8)
        tree = update(tree, indices, values)
        for index, value in zip(indices, values, strict=True):
            if 0 <= index < capacity and 0 <= value < np.inf:
                plain[index] = value
    assert sum_tree.total(tree) == plain.sum()
    close(sum_tree.get(tree, np.arange(-1, capacity + 1)), [np.nan, *plain, np.nan])
    masses = np.floor(rng.random(16) * plain.sum() * 2) / 2
    expected = np.searchsorted(plain.cumsum(), masses, side="right") if plain.any() else np.full(16, -1)
    close(find(tree, masses), expected)


def test_removing_a_huge_leaf_leaves_no_residue():
    assert sum_tree.total(sum_tree.update(tree_of(1e8, 1), 0, 0.0)) == 1


def test_a_million_wild_updates_cause_no_drift():
    def scramble(tree, key):
        index_key, value_key = jax.random.split(key)
        values = 10 ** jax.random.uniform(value_key, (1000,), minval=-6, maxval=6)
        return sum_tree.update(tree, jax.random.randint(index_key, (1000,), 0, 100), values), None

    tree, _ = jax.lax.scan(scramble, sum_tree.init(1000), jax.random.split(KEY, 1000))
    tree = update(tree, np.arange(100), np.full(100, 0.01))
    close(sum_tree.total(tree), 1.0, 1e-6)
    assert set(find(tree, np.linspace(0, 1.001, 5000)).tolist()) == set(range(100))


def test_the_last_of_repeated_indices_wins():
    assert sum_tree.total(update(tree_of(1, 1, 1, 1), np.array([0, 0]), np.array([3.0, 5.0]))) == 8
    assert sum_tree.total(update(tree_of(1, 1, 1, 1), np.array([0, 0]), np.array([5.0, 3.0]))) == 6


def test_masses_at_and_past_the_ends_find_positive_leaves():
    assert find(tree_of(0, 1, 1, 0), np.array([-1, 0, 2, np.inf, np.nan])).tolist() == [1, 1, 2, 2, -1]


def test_the_tree_works_under_vmap_and_grad():
    def total(values):
        return sum_tree.total(sum_tree.update(sum_tree.init(6), jnp.array([5, 0, 5]), values))

    close(jax.jit(jax.vmap(jax.grad(total)))(jnp.ones((2, 3))), [[0, 1, 1]] * 2)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        sum_tree.init(0)
    with pytest.raises(ValueError, match=r"values has shape \(1,\) but indices has \(2,\)"):
        sum_tree.update(sum_tree.init(4), [0, 1], [1.0])

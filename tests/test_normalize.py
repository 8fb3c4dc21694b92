import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxrl import normalize
from tests.helpers import close, finite_differences

update = jax.jit(normalize.update)


@given(st.integers(0, 2**32 - 1))
def test_running_moments_equal_those_of_all_unmasked_data(seed):
    rng = np.random.default_rng(seed)
    data, mask = rng.normal(100, 3, (5, 4, 2, 3)).astype("f"), rng.random((5, 4, 2)) < 0.7
    mask[0] = False
    data[~mask] = np.nan
    stats = normalize.init(np.zeros(3))
    for batch, keep in zip(data, mask, strict=True):
        stats = update(stats, batch, mask=keep)
    close(stats.mean, data[mask].mean(0))
    close(stats.variance, data[mask].var(0), 1e-3)


@pytest.mark.parametrize("batch", [[2.0, 2.0, 2.0], [2.0]])
def test_a_constant_batch_normalises_to_finite_numbers(batch):
    stats = normalize.update(normalize.init(0.0), np.array(batch))
    close(normalize.standardize(stats, np.array([2.0, 3.0])), [0, 10])


def test_integer_leaves_pass_through_and_scaling_keeps_the_sign():
    batch = {"x": np.array([2.0, 6.0]), "id": np.array([5, 7])}
    stats = normalize.update(normalize.init({"x": 0.0, "id": 0}), batch)
    out = normalize.standardize(stats, batch)
    close([out["x"], out["id"], normalize.scale(stats, batch)["x"]], [[-1, 1], [5, 7], [1, 3]])


def test_normalising_works_under_vmap_and_grad():
    @jax.jit
    def first(x):
        return normalize.standardize(normalize.update(normalize.init(0.0), x), x)[0]

    rows = np.array([[1.0, 2.0, 4.0], [0.0, -3.0, 1.0]], "f")
    close(jax.vmap(jax.grad(first))(rows), [finite_differences(first, row) for row in rows], 1e-3)


def test_a_batch_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"values\['x'\] has shape \(4, 1\)"):
        normalize.update(normalize.init({"x": np.zeros(3)}), {"x": np.zeros((4, 1))})

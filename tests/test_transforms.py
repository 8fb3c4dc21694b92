import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl import transforms
from tests.helpers import close

X = np.float32([-1e6, -8.0, -1e-4, 0.0, 1e-4, 3.0, 1e6])


@pytest.mark.parametrize(
    ("forward", "inverse", "formula", "slope_at_zero"),
    [
        (transforms.symlog, transforms.symexp, lambda x: np.sign(x) * np.log(1 + abs(x)), 1.0),
        (
            transforms.rescale,
            transforms.inverse_rescale,
            lambda x: np.sign(x) * ((abs(x) + 1) ** 0.5 - 1) + x / 1e3,
            0.501,
        ),
    ],
)
def test_a_scale_and_its_inverse_keep_their_digits_and_their_slope_at_zero(forward, inverse, formula, slope_at_zero):
    there, back, slopes = jax.jit(
        lambda x: (forward(x), inverse(forward(x)), [jax.grad(f)(0.0) for f in (forward, inverse)])
    )(X)
    np.testing.assert_allclose(there, formula(np.float64(X)), rtol=1e-5)
    np.testing.assert_allclose(back, X, rtol=1e-5)
    close(slopes, [slope_at_zero, 1 / slope_at_zero])


def test_two_hot_shares_a_value_between_uneven_atoms():
    probs = jax.jit(lambda x: transforms.two_hot(values=x, atoms=[-1, 0, 4]))(np.float32([-9, -0.25, 0, 1, 9, np.nan]))
    close(probs, [[1, 0, 0], [0.25, 0.75, 0], [0, 1, 0], [0, 0.75, 0.25], [0, 0, 1], [np.nan] * 3])


def test_hl_gauss_gives_the_masses_of_a_truncated_normal():
    edges = np.array([0.0, 1.0, 2.0, 4.0])
    expected = [np.diff(stats.truncnorm.cdf(edges, -x / 0.75, (4 - x) / 0.75, x, 0.75)) for x in (0.3, 4.0)]
    close(jax.jit(transforms.hl_gauss)(values=np.float32([0.3, 1e3]), edges=edges, scale=0.75), expected)


@pytest.mark.parametrize(
    ("atoms", "message"), [([0, 2, 1], "atoms must increase"), ([[0, 1]], "atoms must be one row")]
)
def test_bad_atoms_are_named(atoms, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda x: transforms.two_hot(values=x, atoms=atoms))(0.0)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_popart_follows_the_moments_and_preserves_the_outputs(shape):
    rng, outputs = np.random.default_rng(0), int(np.prod(shape))
    features, kernel, bias = (rng.normal(size=size).astype("f") for size in ((4, 3), (3, outputs), (outputs,)))
    before, state, moments = features @ kernel + bias, transforms.PopArt.init(shape), np.array([0.0, 1.0])
    for targets in rng.normal(50, 10, (3, 8, *shape)):
        state, kernel, bias = jax.jit(type(state).update)(
            state, targets=targets, kernel=kernel, bias=bias, step_size=0.25
        )
        moments = [0.75 * old + 0.25 * (targets**power).mean(0) for old, power in zip(moments, (1, 2), strict=True)]
    close([state.mean, state.scale], [moments[0], np.sqrt(moments[1] - moments[0] ** 2)])
    close(state.unnormalize(features @ kernel + bias), before, 1e-4)
    close(state.normalize(state.mean + 2 * state.scale), np.full(shape, 2.0))
    with pytest.raises(ValueError, match="targets has shape"):
        state.update(targets=targets[..., None], kernel=kernel, bias=bias, step_size=0.25)

"""The quantile loss and TQC's truncation have one form for CPUs and one for other platforms."""

import jax
import numpy as np
import pytest

from jaxrl import losses
from tests.helpers import close

FORM = jax.make_user_context(None)  # It keys jit's cache.


@pytest.fixture(params=["cpu", "default"])
def platform(request, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **forms: forms[request.param]())
    with FORM(request.param):
        yield


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize("count", [0, 3])
def test_only_the_highest_values_are_dropped(count):
    values = np.random.default_rng(0).integers(-4, 5, (2, 20, 7)).astype("f")
    values[0, :3, 0], values[0, 2:5, -1] = np.inf, -np.inf
    kept = losses.drop_highest(values=values, count=count)
    np.testing.assert_array_equal(np.sort(kept), np.sort(values)[..., : 7 - count])


@pytest.mark.parametrize(("values", "count"), [([1.0, 2.0], 2), ([1.0, 2.0], -1), (1.0, 0)])
def test_a_count_that_is_negative_or_leaves_nothing_is_refused(values, count):
    with pytest.raises(ValueError, match="count"):
        losses.drop_highest(values=values, count=count)


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize("delta", [None, 0.5])
def test_the_quantile_loss_and_its_gradient_are_the_papers(delta):
    random = np.random.default_rng(0)
    quantiles, fractions, targets = (random.random((2, 3, size), "f") for size in (4, 4, 5))
    u = targets[..., None, :] - quantiles[..., None]
    weights, slopes = np.abs(fractions[..., None] - (u < 0)), np.sign(u) if delta is None else (u / delta).clip(-1, 1)
    sizes = np.abs(u) if delta is None else np.where(np.abs(u) < delta, u**2 / (2 * delta), np.abs(u) - delta / 2)

    def loss(quantiles):
        return losses.quantile_regression(quantiles=quantiles, fractions=fractions, targets=targets, huber_delta=delta)

    each, gradient = jax.jit(lambda x: (loss(x), jax.grad(lambda x: loss(x).sum())(x)))(quantiles)
    close(each, (weights * sizes).mean(-1).sum(-1))
    close(gradient, -(weights * slopes).mean(-1))

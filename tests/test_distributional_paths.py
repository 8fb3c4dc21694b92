"""The forms that the distributional losses and noisy layers take on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxrl import losses
from jaxrl.losses.softmax import log_softmax, softmax
from jaxrl.networks import noisy
from tests.helpers import KEY, close


def test_softmax_is_scipys_for_logits_of_any_size():
    logits = np.random.default_rng(0).standard_normal((2, 4, 51), "f") * np.array([1, 30, 1e4, 1e30], "f")[:, None]
    logits[1] -= 2 * np.abs(logits[1]).max(-1, keepdims=True)
    logits[:, :, 3] = -np.inf
    close(jax.jit(softmax)(logits), special.softmax(logits, -1))
    close(jax.jit(log_softmax)(logits), special.log_softmax(logits, -1))


def test_a_nan_logit_spoils_its_whole_row_and_no_other():
    logits = np.where(np.eye(52, 51), np.nan, 0).astype("f")
    np.testing.assert_array_equal(np.isnan(jax.jit(softmax)(logits)), np.tile(np.arange(52)[:, None] < 51, 51))


def test_the_projection_is_the_papers_loop_for_uneven_atoms_and_several_batch_axes():
    random = np.random.default_rng(1)
    atoms, probs = np.sort(random.uniform(-3, 3, 9)), random.dirichlet(np.ones(9), (2, 5))
    rewards, discounts, expected = random.normal(0, 2, (2, 5)), random.uniform(0.1, 1, (2, 5)), np.zeros((2, 5, 9))
    for *example, source in np.ndindex(2, 5, 9):
        place = np.interp(rewards[*example] + discounts[*example] * atoms[source], atoms, np.arange(9))
        below = min(int(place), 7)
        expected[*example, below : below + 2] += probs[*example, source] * np.array([below + 1 - place, place - below])
    close(losses.categorical_projection(probs=probs, atoms=atoms, rewards=rewards, discounts=discounts), expected)


def test_the_projection_refuses_atoms_that_do_not_increase():
    with pytest.raises(ValueError, match="atoms must increase"):
        losses.categorical_projection(probs=[0.5, 0.5], atoms=[1.0, 0.0], rewards=0.0, discounts=1.0)


def test_each_noisy_layer_has_a_draw_of_its_own():
    params = noisy.init({"a": {"kernel": jnp.zeros((1, 2))}, "b": {"kernel": jnp.zeros((4, 3))}}, 1.0)
    for index, drawn in enumerate(jax.tree.leaves(jax.jit(noisy.sample)(KEY, params))):
        noise = np.asarray(jax.random.normal(jax.random.fold_in(KEY, index), (sum(drawn.shape),)))
        close(drawn, np.outer(*np.split(np.sign(noise) * np.sqrt(np.abs(noise)), [len(drawn)])) / np.sqrt(len(drawn)))


@pytest.mark.parametrize(("targets", "mean"), [(46, 0.0), (46, 1e5), (300, 0.0)])
def test_the_quantile_loss_keeps_its_digits_for_large_returns_and_many_targets(targets, mean):
    random = np.random.default_rng(0)
    theta, y = (mean + scale * random.standard_normal((6, size), "f") for size, scale in ((25, 4), (targets, 1)))
    tau, u = random.random((6, 25), "f"), y[:, None].astype("d") - theta[..., None]
    weights = (tau[..., None] - (u < 0)) / targets

    def loss(theta, y):
        return losses.quantile_regression(quantiles=theta, fractions=tau, targets=y, stop_target_gradients=False).sum()

    value, (of_quantiles, of_targets) = jax.jit(jax.value_and_grad(loss, (0, 1)))(theta, y)
    close(value, (weights * u).sum(), 2e-6)
    close(of_quantiles, -weights.sum(2))
    close(of_targets, weights.sum(1))

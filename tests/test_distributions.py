import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxrl.distributions import Bernoulli, Categorical, Normal, Product, TanhNormal
from tests.helpers import KEY, close, finite_differences

BUILDERS = {
    "categorical": lambda x: Categorical(logits=x),
    "masked": lambda x: Categorical(logits=x, mask=jnp.broadcast_to(jnp.array([True, False, True]), x.shape)),
    "bernoulli": lambda x: Bernoulli(logits=x),
    "normal": lambda x: Normal(loc=x, scale=jnp.exp(x / 4)),
    "tanh-normal": lambda x: TanhNormal(loc=x, scale=jnp.exp(x / 4) / 2),
    "product": lambda x: Product(parts={"a": Categorical(logits=x), "b": (Normal(loc=x, scale=jnp.exp(x / 4)),)}),
}
X, Y = np.array([0.5, -1.0, 0.2], "f"), np.array([-0.3, 0.4, 0.6], "f")


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
class TestEveryDistribution:
    def test_entropy_and_kl_are_the_averages_over_its_draws(self, build):
        def draw(key):
            value, log_prob = build(X).sample_and_log_prob(key)
            return log_prob, build(X).log_prob(build(X).sample(key)), build(Y).log_prob(value)

        ours, scored_again, theirs = jax.jit(jax.vmap(draw))(jax.random.split(KEY, 100_000))
        close(scored_again, ours, 1e-3)
        close(build(X).entropy(), -ours.mean(), 0.02)
        close(build(X).kl(build(Y)), (ours - theirs).mean(), 0.02)

    def test_gradients_match_finite_differences(self, build):
        value = build(Y).mode()
        total = jax.jit(lambda x: build(x).log_prob(value) + build(x).entropy() + build(Y).kl(build(x)))
        close(jax.jit(jax.grad(total))(X), finite_differences(total, X), 5e-3)

    def test_gives_one_number_per_member_of_the_batch(self, build):
        def shapes():
            batch = build(jnp.zeros((4, 5, 3)))
            return batch.log_prob(batch.sample(KEY)), batch.entropy(), batch.kl(batch)

        assert [out.shape for out in jax.eval_shape(shapes)] == [(4, 5)] * 3

    def test_does_not_broadcast(self, build):
        with pytest.raises(ValueError, match="has shape"):
            build(jnp.zeros((4, 3))).log_prob(build(X).mode())


def test_densities_match_scipy():
    close(Categorical(logits=X).log_prob(1), special.log_softmax(X)[1])
    close(Bernoulli(logits=X).log_prob([1, 0, 1]), stats.bernoulli.logpmf([1, 0, 1], special.expit(X)).sum())
    close(Normal(loc=X, scale=[1, 2, 3]).log_prob(Y), stats.norm.logpdf(Y, X, [1, 2, 3]).sum())
    squashed = stats.norm.logpdf(np.arctanh(Y), X, [1, 2, 3]) - np.log(1 - Y**2)
    close(TanhNormal(loc=X, scale=[1, 2, 3]).log_prob(Y), squashed.sum())


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 0.1), (2.0, 1.0), (0.5, 3.0)])
def test_tanh_normal_entropy_matches_numerical_integration(loc, scale):
    slope, _ = integrate.quad(lambda u: -2 * np.log(np.cosh(u)) * stats.norm.pdf(u, loc, scale), -40, 40, points=[loc])
    assert abs(TanhNormal(loc=[loc], scale=[scale]).entropy() - stats.norm.entropy(loc, scale) - slope) < 1e-3


def test_a_saturated_tanh_stays_finite():
    def at(loc):
        return TanhNormal(loc=loc[None], scale=jnp.ones(1))

    ten = jnp.float32(10)
    close(at(ten).log_prob_before_tanh([10.0]), 17.6948)
    for score in (
        lambda loc: at(loc).log_prob_before_tanh(loc[None]),
        lambda loc: at(loc).sample_and_log_prob(KEY)[1],
        lambda loc: at(loc).log_prob([1.0]),
        lambda loc: at(loc).log_prob([-1.0]),
    ):
        assert np.isfinite(jax.value_and_grad(score)(ten)).all()


def test_a_masked_action_is_never_taken():
    policy = Categorical(logits=np.tile([0.0, 50.0, np.log(3)], (4000, 1)), mask=np.tile([1, 0, 1], (4000, 1)))
    close(np.bincount(policy.sample(KEY)) / 4000, [0.25, 0, 0.75], 0.02)
    assert (policy.mode() == 2).all()
    assert (policy.log_prob(np.ones(4000, int)) == -np.inf).all()


def test_impossible_values_are_flagged():
    assert np.isnan(Categorical(logits=np.zeros((2, 3))).log_prob([3, -1])).all()
    assert np.isnan(Bernoulli(logits=[0.0]).log_prob([2]))
    assert np.isnan(TanhNormal(loc=[0.0], scale=[1.0]).log_prob([1.5]))
    stuck = Categorical(logits=X, mask=[False] * 3)
    assert stuck.sample(KEY) == stuck.mode() == -1
    assert np.isnan(stuck.entropy())


def test_the_parts_of_a_product_draw_independently():
    part = Normal(loc=[0.0], scale=[1.0])
    first, second = Product(parts=(part, part)).sample(KEY)
    assert first != second

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import exploration, schedules
from tests.helpers import KEY, close

N = 40_000


@pytest.mark.parametrize(
    ("epsilon", "mask", "expected"),
    [
        (0.0, None, [0, 0, 1, 0]),
        (0.4, None, [0.1, 0.1, 0.7, 0.1]),
        (0.3, [1, 1, 0, 1], [0.1, 0.8, 0, 0.1]),
        (1.0, [0, 1, 0, 1], [0, 0.5, 0, 0.5]),
    ],
)
def test_epsilon_greedy_spreads_epsilon_over_the_allowed_actions(epsilon, mask, expected):
    def choose(key):
        return exploration.epsilon_greedy(key, q_values=[0.0, 2.0, 3.0, 1.0], epsilon=epsilon, mask=mask)

    shares = np.bincount(jax.jit(jax.vmap(choose))(jax.random.split(KEY, N)), minlength=4) / N
    close(shares, expected, 0.01)
    assert ((shares == 0) == (np.array(expected) == 0)).all()


def test_epsilon_greedy_flags_a_state_with_no_allowed_action():
    assert exploration.epsilon_greedy(KEY, q_values=[1.0, 2.0], epsilon=0.5, mask=[False, False]) == -1


def test_gaussian_noise_follows_its_schedule():
    noise = exploration.Gaussian(scale=schedules.Linear(start=1.0, end=0.0))
    _, actions = noise.perturb(KEY, noise.init((N,)), jnp.full(N, 3.0), progress=0.75)
    close([actions.mean(), actions.std()], [3.0, 0.25], 0.005)


def test_ornstein_uhlenbeck_noise_is_an_autoregression_with_the_known_moments():
    noise = exploration.OrnsteinUhlenbeck(scale=0.3, theta=0.4, dt=0.5)
    _, path = jax.lax.scan(
        lambda x, key: noise.perturb(key, x, jnp.zeros(N)), noise.init((N,)), jax.random.split(KEY, 40)
    )
    assert path[-1].var() == pytest.approx(0.3**2 * 0.5 / (1 - 0.8**2), rel=0.03)
    assert np.corrcoef(path[-2], path[-1])[0, 1] == pytest.approx(0.8, abs=0.01)


def test_ornstein_uhlenbeck_noise_restarts_with_each_episode():
    noise = exploration.OrnsteinUhlenbeck(scale=0.0, theta=0.25)
    _, actions = noise.perturb(KEY, jnp.ones((2, 1)), jnp.zeros((2, 1)), first=jnp.array([True, False]))
    close(actions, [[0.0], [0.75]])


@pytest.mark.parametrize("kind", [exploration.Gaussian, exploration.OrnsteinUhlenbeck])
def test_noise_is_differentiable_in_its_scale(kind):
    def draw(scale):
        return kind(scale=scale).perturb(KEY, kind().init(()), jnp.zeros(()))[1]

    close(jax.jit(jax.vmap(jax.grad(draw)))(jnp.array([0.1, 2.0])), [jax.random.normal(KEY)] * 2)

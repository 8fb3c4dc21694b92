"""What is special to C51, Rainbow, QR-DQN, IQN and PQN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.envs import Step
from jaxrl.networks import noisy
from tests.agents.cases import init_learner
from tests.helpers import KEY, RAW, close

SPEC = jaxrl.Spec(observation_space=Box(-9.0, 9.0, (2,)), action_space=Discrete(2))
SETTINGS = {"hidden": (32,), "gamma": 0.5, "learning_rate": jaxrl.schedules.Linear(start=5e-3, end=0.0), "epsilon": 1.0}
SETTINGS |= {"n_step": 1}  # Longer returns would be those of random play.


class Gamble(jaxrl.Record):
    """At the second step, action 0 earns 0, and action 1 earns -1 one time in four and else 1."""

    observation_space, action_space = Box(0.0, 2.0, (1,)), Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        reward = time * action * jnp.where(jax.random.bernoulli(key, 0.25), -1.0, 1.0)
        return time + 1, Step(obs=jnp.ones(1) + time, reward=reward, terminated=time == 1)


def learned(agent):
    """The distributions at the first step, where the gamble counts half, and at the second."""
    learner = jaxrl.train(agent, jaxrl.envs.from_jax(Gamble(), num_envs=8), steps=24_000).state.learner
    values, probs = agent.return_distribution(learner, obs := np.array([[0.0], [1.0]]))
    close((values * probs).sum(-1), agent.q_values(learner, obs), 1e-4)
    close(agent.q_values(learner, obs), [[0.25, 0.25], [0, 0.5]], 0.07)
    return values, probs


def test_c51_learns_the_probability_of_each_return():
    values, probs = learned(jaxrl.C51(**SETTINGS, atoms=5, v_min=-1.0, v_max=1.0))
    close(values[0, 0], [-1, -0.5, 0, 0.5, 1])
    close(probs, [[[0, 0.25, 0, 0.75, 0]] * 2, [[0, 0, 1, 0, 0], [0.25, 0, 0, 0, 0.75]]], 0.03)


@pytest.mark.parametrize("kind", [jaxrl.QRDQN, jaxrl.IQN])
def test_the_quantiles_of_a_return_are_learned(kind):
    values, _ = learned(kind(**SETTINGS, **RAW, quantiles=4, layer_norm=False))
    close(values, [[[-0.5, 0.5, 0.5, 0.5]] * 2, [[0, 0, 0, 0], [-1, 1, 1, 1]]], 0.1)


def test_a_noisy_layer_has_factorised_noise_of_the_papers_size():
    params = noisy.init({"layer": {"kernel": jnp.ones((4, 3)), "bias": jnp.zeros(3)}}, 0.5)
    drawn = jax.vmap(lambda key: noisy.sample(key, params)["layer"])(jax.random.split(KEY, 20_000))
    noise, square = np.asarray(drawn["kernel"]) - 1, np.sqrt(2 / np.pi)  # The mean square of sign(x) sqrt|x|.
    close(noise.mean(0), np.zeros((4, 3)), 0.01)
    close(noise.std(0), np.full((4, 3), 0.5 / 2 * square), 0.01)
    close(drawn["bias"].std(0), np.full(3, 0.5 / 2 * np.sqrt(square)), 0.01)
    assert np.linalg.matrix_rank(np.vstack([noise[0], drawn["bias"][0]]), tol=1e-5) == 1
    assert noisy.mean(params).keys() == {"layer"}


@pytest.mark.parametrize("scale", [0.5, None])
def test_rainbow_explores_by_its_noisy_layers_alone(scale):
    learner = init_learner(agent := jaxrl.Rainbow(hidden=(8,), noisy_layers=scale), SPEC)

    def actions(explore):
        policy = agent.policy(learner, explore=explore)
        act = jax.vmap(lambda key: policy.act(key, policy.init_memory(key, 1), jnp.ones((1, 2))).action)
        return np.unique(jax.jit(act)(jax.random.split(KEY, 200))).size

    assert (actions(False), actions(True)) == (1, 2 if scale else 1)


def test_the_noise_is_learned_away_where_it_only_adds_error():
    agent = jaxrl.DQN(**SETTINGS | {"hidden": ()}, noisy_layers=0.5)
    params = jaxrl.train(agent, jaxrl.envs.from_jax(Gamble(), num_envs=8), steps=24_000).state.learner.critic.params
    assert max(np.abs(x).max() for x in jax.tree.leaves(params["noise_scales"])) < 0.05


@pytest.mark.parametrize(("cut", "expected"), [(False, [4.0625, 4.25, 5]), (True, [4, 4, 5])])
def test_pqns_targets_are_lambda_returns_of_the_best_next_value(cut, expected):
    learner = init_learner(agent := jaxrl.PQN(hidden=(), gamma=0.5, q_lambda=0.5), SPEC)
    q_is_obs = jax.tree.map(lambda x: jnp.eye(2) if x.ndim == 2 else 0 * x, learner.critic.params)
    rollout = jaxrl.Rollout(
        obs=jnp.zeros((3, 1, 2)),
        actions=jnp.ones((3, 1), int),
        rewards=jnp.array([[1.0], [2], [4]]),
        next_obs=jnp.array([[[8.0, 1]], [[-3, 4]], [[2, 0]]]),
        terminated=jnp.zeros((3, 1), bool),
        truncated=jnp.array([[False], [cut], [False]]),
        first=jnp.array([[True], [False], [cut]]),
    )
    close(agent.make_batch(learner.replace(critic=learner.critic.replace(params=q_is_obs)), rollout).targets, expected)


@pytest.mark.parametrize("layer_norm", [True, False])
def test_layer_norm_keeps_pqns_values_from_growing_with_the_observation(layer_norm):
    learner = init_learner(agent := jaxrl.PQN(layer_norm=layer_norm), SPEC)
    near, far = agent.q_values(learner, np.array([[1.0, 2.0], [1e3, 2e3]]))
    close(far, near * (1 if layer_norm else 1e3), 1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrl.C51(v_min=1.0, v_max=1.0), "v_max - v_min must be above 0"),
        (lambda: jaxrl.C51(atoms=1), "atoms must be"),
        (lambda: jaxrl.C51(huber_delta=1.0), "huber_delta"),
        (lambda: jaxrl.Rainbow(parameter_noise=0.1), "choose one"),
        (lambda: jaxrl.PQN(q_lambda=2.0), "q_lambda must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()

"""The public modules, and optimisers that keep the learning rate in their state."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.agents import Optimizer, TrainState
from jaxrl.networks import CNN, MLP
from tests.helpers import KEY, close

SMALL = CNN(layers=((2, 3, 1),), features=4)


class Within(nn.Module):
    divisor: float | None = None

    @nn.compact
    def __call__(self, x):
        return SMALL.clone(parent=self)(x if self.divisor is None else x / self.divisor)


def q_values(network, space, obs, **settings):
    agent, spec = jaxrl.DQN(network=network, **settings), jaxrl.Spec(observation_space=space, action_space=Discrete(2))
    return jax.jit(lambda: agent.q_values(agent.init_learner(KEY, spec), obs))()


@pytest.mark.parametrize("shape", [(2,), (5, 3, 2), (2, 2, 3, 7)])
def test_an_mlp_acts_on_the_last_axis_of_any_input(shape):
    mlp, x = MLP(hidden=(3,)), np.random.default_rng(0).normal(size=shape).astype(np.float32)
    kernel = np.linspace(-1, 1, shape[-1] * 3, dtype=np.float32).reshape(-1, 3)

    def total(kernel):
        y = mlp.apply({"params": {"Dense_0": {"kernel": kernel, "bias": jnp.zeros(3)}}}, x)
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, has_aux=True))(kernel)
    expected = np.tanh(x @ kernel)
    assert y.shape == expected.shape
    close(y, expected)
    close(gradient, x.reshape(-1, shape[-1]).T @ (1 - expected**2).reshape(-1, 3))


@pytest.mark.parametrize(
    ("network", "shape", "high", "divisor"),
    [
        (SMALL, (4, 4, 1), 255, 255),
        (Within(), (4, 4, 1), 255, 255),
        (MLP(hidden=(3,)), (6,), 255, 255),
        (Within(divisor=255.0), (4, 4, 1), 255, 1),
        (SMALL, (4, 4, 1), 1, 1),
    ],
)
def test_bytes_are_scaled_once_and_other_integers_never(network, shape, high, divisor):
    obs = np.random.default_rng(0).integers(0, high + 1, (3, *shape)).astype(np.uint8)
    floats = q_values(network, Box(0.0, 255.0, shape), obs.astype(np.float32) / divisor)
    close(q_values(network, Box(0, high, shape, np.uint8), obs), floats)


def test_bytes_can_be_left_as_they_are():
    obs = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 1)).astype(np.uint8)
    floats = q_values(SMALL, Box(0.0, 255.0, (4, 4, 1)), obs.astype(np.float32))
    close(q_values(SMALL, Box(0, 255, (4, 4, 1), np.uint8), obs, scale_bytes=False), floats)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.sgd),
        lambda rate: optax.chain(optax.clip(9.0), optax.inject_hyperparams(optax.scale)(step_size=-rate)),
    ],
)
def test_injected_hyperparameters_follow_the_learning_rate(optimizer):
    state = TrainState.init(jnp.zeros(1), Optimizer(factory=optimizer, learning_rate=0.5))
    for rate in (0.5, 0.25):
        state, _ = state.apply_gradients(jnp.ones(1), Optimizer(factory=optimizer, learning_rate=rate))
    close(state.params, [-0.75])


def test_an_optimiser_starts_from_the_learning_rate():
    state, rprop = TrainState.init(jnp.zeros(1), Optimizer(factory=optax.rprop, learning_rate=0.01)), optax.rprop(0.01)
    close(jax.tree.leaves(state.optimizer_state), jax.tree.leaves(rprop.init(jnp.zeros(1))))

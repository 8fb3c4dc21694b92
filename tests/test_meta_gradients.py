"""`stop_target_gradients=False` lets a gradient reach gamma and lambda through a step of learning."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses, returns
from tests.helpers import close, finite_differences

_RNG = np.random.default_rng(0)
R, V, Q = (_RNG.normal(size=shape).astype("f") for shape in (4, 4, (4, 2)))
A, LOG_PI = np.array([0, 1, 1, 0]), np.log(np.tile(np.float32([0.3, 0.7]), (4, 1)))
STEPS = {"rewards": R, "terminated": [0, 1, 0, 0], "truncated": [0, 0, 0, 0]}
RATES = np.float32([0.8, 0.6])

RETURNS = {
    "gae": lambda g, lam: {"values": R, "next_values": V, "gamma": g, "gae_lambda": lam},
    "td_lambda": lambda g, lam: {"next_values": V, "gamma": g, "td_lambda": lam},
    "q_lambda": lambda g, lam: {
        "q_values": Q,
        "actions": Q.argmax(1),
        "next_q_values": Q,
        "gamma": g,
        "td_lambda": lam,
    },
    "retrace": lambda g, lam: {"q_values": R, "next_values": V, "log_ratios": V, "gamma": g, "td_lambda": lam},
    "vtrace": lambda g, lam: {"values": R, "next_values": V, "log_ratios": V, "gamma": g, "gae_lambda": lam},
    "discounted": lambda g, lam: {"gamma": g * lam},
    "n_step": lambda g, lam: {"gamma": g * lam, "n": 2},
}


def td(w, y, gamma, **more):
    return {"q_values": w * Q, "rewards": y, "discounts": jnp.full(4, gamma), "next_target_q_values": Q} | more


def critics(w, y, gamma, q, **more):
    return td(w, y, gamma, q_values=w * q[None], next_target_q_values=q[None]) | more


def surrogate(w, y, **more):
    return {"log_probs": 0.1 * w * V, "advantages": y} | more


def projected(y, gamma, stop):
    given = {"probs": np.exp(LOG_PI), "atoms": [-9.0, 9.0], "rewards": y, "discounts": jnp.full(4, gamma)}
    return losses.categorical_projection(**given, stop_target_gradients=stop)


# Each gives a loss's arguments from a weight, lambda-returns and gamma.
LOSSES = {
    "dqn": lambda *x: td(*x, actions=A),
    "double_dqn": lambda *x: td(*x, actions=A, next_q_values=-Q, huber_delta=9.0),
    "sarsa": lambda *x: td(*x, actions=A, next_actions=A),
    "expected_sarsa": lambda *x: td(*x, actions=A, next_probs=np.exp(LOG_PI)),
    "ddpg_critic": lambda *x: critics(*x, V),
    "sac_critic": lambda w, y, g: critics(w, y, g, V, next_log_probs=R, alpha=g),
    "sac_discrete_critic": lambda w, y, g: critics(
        w, y, g, g * Q, q_values=w * Q[None], actions=A, next_log_probs=LOG_PI, alpha=g
    ),
    "memory_bellman": lambda w, y, g: td(w, y, g, q_values=w * V, next_target_q_values=V),
    "categorical_cross_entropy": lambda w, y, g: {"logits": w * Q, "target_probs": projected(y, g, False)},
    "quantile_regression": lambda w, y, g: {
        "quantiles": w * Q,
        "fractions": np.exp(LOG_PI),
        "targets": y[:, None],
        "huber_delta": 9.0,
    },
    **dict.fromkeys(["expectile", "ppo_value", "marwil_value"], lambda w, y, g: {"values": w * V, "targets": y}),
    "policy_gradient": lambda w, y, g: surrogate(w, y),
    "marwil_policy": lambda w, y, g: surrogate(w, y, beta=0.5),
    "ppo_clip": lambda w, y, g: surrogate(w, y, old_log_probs=0 * V, clip=0.9),
    "ppo_kl_penalty": lambda w, y, g: surrogate(w, y, old_log_probs=0 * V, kl=R, kl_coef=0.1),
    "appo_clip": lambda w, y, g: surrogate(w, y, behavior_log_probs=0 * V, target_log_probs=0 * V, clip=0.9),
}


def assert_flows_unless_stopped(function):
    """`function(rates, **options)` is a number."""
    compiled = jax.jit(jax.value_and_grad(lambda rates, stop: function(rates, stop_target_gradients=stop)))
    value, gradient = compiled(RATES, False)
    assert np.abs(gradient).min() > 1e-3
    np.testing.assert_allclose(gradient, finite_differences(lambda x: compiled(x, False)[0], RATES), 1e-2, 1e-4)
    same, nothing = compiled(RATES, True)
    close(same, value)
    assert not nothing.any()


def test_every_function_that_has_the_option_is_tested():
    functions = [(name, getattr(module, name)) for module in (losses, returns) for name in module.__all__]
    found = {name for name, each in functions if "stop_target_gradients" in inspect.signature(each).parameters}
    assert found == {*RETURNS, *LOSSES, "categorical_projection"}


@pytest.mark.parametrize("name", RETURNS)
def test_a_returns_gradient_in_gamma_and_lambda_is_its_finite_difference(name):
    def total(rates, **options):
        return jnp.square(jax.tree.leaves(getattr(returns, name)(**STEPS, **RETURNS[name](*rates), **options))[0]).sum()

    assert_flows_unless_stopped(total)


@pytest.mark.parametrize("name", LOSSES)
def test_a_meta_gradient_in_gamma_and_lambda_is_its_finite_difference(name):
    def weight_after_a_step(rates, **options):
        targets = returns.td_lambda(**STEPS, next_values=V, gamma=rates[0], td_lambda=rates[1])

        def loss(w):
            return jax.tree.leaves(getattr(losses, name)(**LOSSES[name](w, targets, rates[0]), **options))[0].sum()

        return 0.5 - jax.grad(loss)(0.5)

    assert_flows_unless_stopped(weight_after_a_step)


def test_by_default_a_loss_stops_them_and_a_return_does_not():
    def slope(**options):
        def loss(gamma):
            targets = returns.discounted(**STEPS | {"rewards": np.ones(4)}, gamma=gamma)
            return losses.ppo_value(values=np.zeros(4), targets=targets, **options)[0]

        return jax.jit(jax.grad(loss))(0.5)

    assert (slope(), slope(stop_target_gradients=False)) == (0, 1.5)  # The loss is (1 + gamma)^2 / 2.


def test_a_projected_distribution_follows_its_rewards_and_discounts():
    assert_flows_unless_stopped(lambda x, stop_target_gradients: projected(x[1] * R, x[0], stop_target_gradients)[0, 0])

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxrl import distributions, losses
from tests.helpers import close, finite_differences

REWARDS = np.array([9.4, -1.23])
Q_PAIR = np.array([[10, -90.6], [10.1, -90.5]])
TARGET_PAIR = np.array([[12, -8], [22.3, 10.5]])
LOG_PROBS = np.array([-0.4, -1.0])


def test_dqn_gives_the_worked_numbers():
    out = losses.dqn(
        q_values=[[10.0, 0.0], [0.0, -90.6]],
        actions=[0, 1],
        rewards=REWARDS,
        discounts=[1.0, 1.0],
        next_target_q_values=TARGET_PAIR,
    )
    close(out.loss, [64.98, 6235.09445])
    close(out.td_error, [11.4, 111.67])


def test_double_dueling_dqn_gives_the_worked_numbers():
    out = losses.double_dqn(
        q_values=losses.dueling_q(values=[1, -2], advantages=[[10, -10, 12.4], [-0.101, -4.6, -9.3]]),
        actions=[2, 1],
        rewards=[10.3, -4.25],
        discounts=[0.9, 0.0],
        next_q_values=losses.dueling_q(values=[1, -2], advantages=[[-12.3, 1.2, 1.4], [12.2, -11.5, 9.2]]),
        next_target_q_values=losses.dueling_q(values=[0.1, -0.2], advantages=[[-10.3, 1.5, 1.4], [8.2, -10.9, 9.3]]),
    )
    close(out.td_error, [4.603333, -2.317])
    close(out.loss.mean(), 6.639792)


def test_sac_gives_the_worked_numbers():
    critic = losses.sac_critic(
        q_values=Q_PAIR,
        rewards=REWARDS,
        discounts=[1.0, 1.0],
        next_target_q_values=TARGET_PAIR,
        next_log_probs=LOG_PROBS,
        alpha=0.5,
    )
    close(critic.loss.mean(1), [1709.314225, 1704.645725])
    close(losses.sac_actor(q_values=Q_PAIR, log_probs=LOG_PROBS, alpha=0.5).mean(), 39.95)
    close(losses.sac_alpha(log_alpha=np.log(0.5), log_probs=LOG_PROBS, target_entropy=0.97).mean(), 0.1871497)


def test_twin_critics_share_the_lesser_target():
    out = losses.ddpg_critic(q_values=Q_PAIR, rewards=REWARDS, discounts=[0.5, 0.5], next_target_q_values=TARGET_PAIR)
    close(out.td_error, [[5.4, 85.37], [5.3, 85.27]])
    close(losses.ddpg_actor(q_values=[1.0, -2.0]), [-1.0, 2.0])


def test_huber_loss_matches_scipy():
    errors = np.array([-3.0, -0.5, 0.0, 1.0, 4.0])
    zeros = np.zeros((1, 5))
    out = losses.ddpg_critic(
        q_values=zeros, rewards=errors, discounts=zeros[0], next_target_q_values=zeros, huber_delta=1.5
    )
    close(out.loss[0], special.huber(1.5, errors))


def test_discrete_sac_takes_exact_expectations_and_skips_forbidden_actions():
    log_probs = np.array([np.log(0.25), np.log(0.75), -np.inf])
    q = np.array([[1.0, 4.0, 50.0], [2.0, 3.0, 60.0]])
    entropy = stats.entropy([0.25, 0.75])
    soft_value = 0.25 * 1 + 0.75 * 3 + 0.5 * entropy

    critic = losses.sac_discrete_critic(
        q_values=q, actions=1, rewards=1.0, discounts=0.9, next_target_q_values=q, next_log_probs=log_probs, alpha=0.5
    )
    close(critic.td_error, 1 + 0.9 * soft_value - q[:, 1])
    close(losses.sac_discrete_alpha(log_alpha=2.0, log_probs=log_probs, target_entropy=0.1), 2 * (entropy - 0.1))
    loss, slope = jax.value_and_grad(lambda x: losses.sac_discrete_actor(q_values=q, log_probs=x, alpha=0.5))(log_probs)
    close(loss, -soft_value)
    assert np.isfinite(slope).all()


def test_ppo_clip_is_the_pessimistic_bound():
    ratios, advantages = (grid.ravel() for grid in np.meshgrid([0.5, 0.9, 1.0, 1.1, 1.5], [-2.0, 0.0, 3.0]))
    expected = -np.minimum(ratios * advantages, np.clip(ratios, 0.8, 1.2) * advantages)
    arguments = {"log_probs": np.log(ratios) - 1, "old_log_probs": -np.ones(15), "advantages": advantages}
    close(losses.ppo_clip(**arguments, clip=0.2), expected)
    close(losses.ppo_kl_penalty(**arguments, kl=ratios, kl_coef=2.0), 2 * ratios - ratios * advantages)
    close(losses.ppo_kl_penalty(**arguments, kl=ratios, kl_coef=2.0, clip=0.2), 2 * ratios + expected)


def test_a_clipped_ratio_that_would_overflow_has_no_gradient():
    assert jax.grad(lambda x: losses.ppo_clip(log_probs=x, old_log_probs=-200.0, advantages=1.0, clip=0.2))(0.0) == 0


def test_value_clipping_takes_the_larger_error():
    arguments = {"values": [2.0, 2.0, 0.5], "targets": [3.0, 0.0, 3.0]}
    close(losses.ppo_value(**arguments), [0.5, 2.0, 3.125])
    close(losses.ppo_value(**arguments, old_values=[0.0, 0.0, 0.0], clip=1.0), [2.0, 2.0, 3.125])
    with pytest.raises(ValueError, match="old_values"):
        losses.ppo_value(**arguments, clip=1.0)


def test_approx_kl_averages_to_the_exact_kl():
    old, new = np.array([0.2, 0.8]), np.array([0.6, 0.4])
    close(old @ losses.approx_kl(log_probs=np.log(new), old_log_probs=np.log(old)), stats.entropy(old, new))


def test_the_likelihood_of_a_nested_action_sums_over_its_leaves():
    policy = {
        "turn": distributions.Normal(loc=[[0.0, 1.0]], scale=[[1.0, 2.0]]),
        "pair": (distributions.Categorical(logits=np.log([[0.2, 0.8]])), distributions.Bernoulli(logits=[[0.5]])),
    }
    actions = {"turn": np.array([[0.3, -1.0]]), "pair": (np.array([0]), np.array([[1]]))}
    expected = stats.norm.logpdf([0.3, -1.0], [0, 1], [1, 2]).sum() + np.log(0.2) + np.log(special.expit(0.5))
    close(losses.negative_log_likelihood(distribution=policy, actions=actions), [-expected])


def test_sarsa_bootstraps_from_the_next_action_and_expected_sarsa_from_the_policys_mean():
    given = {"q_values": [1.0, 2.0], "actions": 1, "rewards": 1.0, "discounts": 0.5}
    close(losses.sarsa(**given, next_target_q_values=[4.0, 8.0], next_actions=0).td_error, 1.0)
    close(losses.expected_sarsa(**given, next_target_q_values=[4.0, 8.0], next_probs=[0.25, 0.75]).td_error, 2.5)
    close(losses.expected_sarsa(**given, next_target_q_values=[4.0, -np.inf], next_probs=[1.0, 0.0]).td_error, 1.0)


def test_the_policy_gradient_expectile_and_cross_entropy_by_hand():
    close(losses.policy_gradient(log_probs=[-1.0, -2.0], advantages=[3.0, -1.0]), [3.0, -2.0])
    close(losses.expectile(values=[1.0, 1.0], targets=[3.0, 0.0], expectile=0.7), [2.8, 0.3])
    logits = [np.log(1), np.log(3), -np.inf]
    close(losses.categorical_cross_entropy(logits=logits, target_probs=[0.5, 0.5, 0.0]), -0.5 * np.log(3 / 16))


def test_the_categorical_projection_keeps_mass_that_lands_on_an_atom_or_beyond_the_ends():
    probs = [[0.5, 0.25, 0.25]] * 3 + [[np.nan] * 3]
    given = {"rewards": [0.5, 1.0, -7.0, 1.0], "discounts": [0.5, 1.0, 1.0, 0.0]}
    expected = [[0.25, 0.625, 0.125], [0, 0.5, 0.5], [1, 0, 0], [0, 1, 0]]
    close(losses.categorical_projection(probs=probs, atoms=[0.0, 1.0, 2.0], **given), expected)
    with pytest.raises(ValueError, match=r"atoms has shape \(2,\) but probs has \(4, 3\)"):
        losses.categorical_projection(probs=probs, atoms=[0.0, 1.0], **given)


@pytest.mark.parametrize(("huber_delta", "expected"), [(None, 1.75), (1.0, 1.25), (2.0, 0.84375)])
def test_the_quantile_loss_by_hand(huber_delta, expected):
    given = {"quantiles": [[0.0, 1.0]], "fractions": [[0.25, 0.75]], "targets": [[-1.0, 3.0]]}
    close(losses.quantile_regression(**given, huber_delta=huber_delta), [expected])


def test_the_quantile_and_expectile_losses_are_least_at_those_statistics():
    samples, grid = np.random.default_rng(0).exponential(size=99), np.linspace(0, 3, 601)[:, None]
    tiled = np.tile(samples, (len(grid), 1))
    each = losses.quantile_regression(quantiles=grid, fractions=np.full_like(grid, 0.8), targets=tiled)
    close(grid[each.argmin(), 0], np.quantile(samples, 0.8, method="inverted_cdf"), 0.005)
    each = losses.expectile(values=np.tile(grid, 99), targets=tiled, expectile=0.8).mean(1)
    close(grid[each.argmin(), 0], stats.expectile(samples, 0.8), 0.005)


# The contract of every loss: each argument's axes, and the arguments that get a gradient.
BACKUP = {"rewards": "B", "discounts": "B"}
Q_LEARNING = {"q_values": "BA", "actions": "B", **BACKUP, "next_target_q_values": "BA"}
CRITIC = {"q_values": "NB", **BACKUP, "next_target_q_values": "NB"}
RATIO = {"log_probs": "B", "old_log_probs": "B"}
CONTRACTS = {
    "dqn": (Q_LEARNING, {"q_values"}),
    "double_dqn": (Q_LEARNING | {"next_q_values": "BA"}, {"q_values"}),
    "sarsa": (Q_LEARNING | {"next_actions": "B"}, {"q_values"}),
    "expected_sarsa": (Q_LEARNING | {"next_probs": "BA"}, {"q_values"}),
    "policy_gradient": ({"log_probs": "B", "advantages": "B"}, {"log_probs"}),
    "categorical_cross_entropy": ({"logits": "BA", "target_probs": "BA"}, {"logits"}),
    "quantile_regression": ({"quantiles": "BA", "fractions": "BA", "targets": "BN"}, {"quantiles"}),
    "expectile": ({"values": "B", "targets": "B"}, {"values"}),
    "dueling_q": ({"values": "B", "advantages": "BA"}, {"values", "advantages"}),
    "ddpg_critic": (CRITIC, {"q_values"}),
    "skill_dynamics": ({"log_probs": "B", "policy_log_probs": "B", "behavior_log_probs": "B"}, {"log_probs"}),
    "ddpg_actor": ({"q_values": "B"}, {"q_values"}),
    "sac_critic": (CRITIC | {"next_log_probs": "B", "alpha": ""}, {"q_values"}),
    "sac_actor": ({"q_values": "NB", "log_probs": "B", "alpha": ""}, {"q_values", "log_probs"}),
    "sac_alpha": ({"log_alpha": "", "log_probs": "B", "target_entropy": ""}, {"log_alpha"}),
    "sac_discrete_critic": (
        Q_LEARNING | {"q_values": "NBA", "next_target_q_values": "NBA", "next_log_probs": "BA", "alpha": ""},
        {"q_values"},
    ),
    "sac_discrete_actor": ({"q_values": "NBA", "log_probs": "BA", "alpha": ""}, {"log_probs"}),
    "sac_discrete_alpha": ({"log_alpha": "", "log_probs": "BA", "target_entropy": ""}, {"log_alpha"}),
    "ppo_clip": (RATIO | {"advantages": "B", "clip": ""}, {"log_probs"}),
    "ppo_kl_penalty": (RATIO | {"advantages": "B", "kl": "B", "kl_coef": ""}, {"log_probs", "kl", "kl_coef"}),
    "ppo_value": ({"values": "B", "targets": "B", "old_values": "B", "clip": ""}, {"values"}),
    "approx_kl": (RATIO, {"log_probs"}),
    "appo_clip": (
        dict.fromkeys(("log_probs", "behavior_log_probs", "target_log_probs", "advantages"), "B") | {"clip": ""},
        {"log_probs"},
    ),
    "marwil_policy": ({"log_probs": "B", "advantages": "B", "beta": "", "scale": ""}, {"log_probs"}),
    "marwil_value": ({"values": "B", "targets": "B"}, {"values"}),
    "memory_bellman": ({"q_values": "B", **BACKUP, "next_target_q_values": "B"}, {"q_values"}),
    "memory_saved_gradient": ({"writes": "BA", "gradients": "BA"}, {"writes"}),
    "preference": ({"first_rewards": "NB", "second_rewards": "NB", "labels": "B"}, {"first_rewards", "second_rewards"}),
}


def example(name, batch=(5,), seed=0):
    rng, sizes = np.random.default_rng(seed), {"N": (2,), "B": batch, "A": (3,)}
    shapes = {argument: sum((sizes[axis] for axis in axes), ()) for argument, axes in CONTRACTS[name][0].items()}
    return {
        argument: rng.integers(3, size=shape) if "actions" in argument else rng.uniform(0.1, 1, shape).astype("f")
        for argument, shape in shapes.items()
    }


def call(name, arguments):
    out = getattr(losses, name)(**arguments)
    return out.loss if isinstance(out, losses.TDLoss) else out


def test_every_loss_on_arrays_has_a_contract():
    others = {"TDLoss", "negative_log_likelihood", "categorical_projection", "quantile_fractions", "drop_highest"}
    assert set(CONTRACTS) == set(losses.__all__) - others


@pytest.mark.parametrize("name", CONTRACTS)
def test_gradients_match_finite_differences_and_reach_nothing_else(name):
    arguments = example(name)
    total = jax.jit(lambda changes: jnp.sin(call(name, arguments | changes)).sum())
    grads = jax.jit(jax.grad(total))({key: value for key, value in arguments.items() if "actions" not in key})
    for key, grad in grads.items():
        if key in CONTRACTS[name][1]:
            close(grad, finite_differences(lambda x, key=key: total({key: x}), arguments[key], step=1e-3), 5e-3)
            assert np.any(grad != 0)
        else:
            assert np.all(grad == 0), key


@pytest.mark.parametrize("name", CONTRACTS)
def test_vmap_and_several_batch_axes_agree(name):
    arguments, axes = example(name, batch=(4, 5)), CONTRACTS[name][0]
    batch_axes = {key: axes[key].index("B") if axes[key] else None for key in arguments}
    whole = jax.jit(lambda a: call(name, a))(arguments)
    mapped = jax.vmap(lambda a: call(name, a), in_axes=(batch_axes,), out_axes=whole.shape.index(4))
    close(jax.jit(mapped)(arguments), whole)


@pytest.mark.parametrize("name", CONTRACTS)
def test_an_extra_axis_is_an_error_that_names_the_argument(name):
    arguments, axes = example(name), CONTRACTS[name][0]
    alone = sum(map(bool, axes.values())) == 1
    for key in (key for key in arguments if not (alone and axes[key])):
        with pytest.raises(ValueError, match=key):
            call(name, arguments | {key: arguments[key][..., None]})


def test_a_shape_error_names_both_arguments_and_shapes():
    with pytest.raises(ValueError, match=r"targets has shape \(4, 1\) but values has \(4,\); drop the last axis"):
        losses.ppo_value(values=np.zeros(4), targets=np.zeros((4, 1)))


@pytest.mark.parametrize("name", ["dqn", "double_dqn", "sac_discrete_critic", "sarsa", "expected_sarsa"])
def test_an_action_out_of_range_gives_nan_for_its_example_alone(name):
    loss = jax.jit(lambda a: call(name, a))(example(name, batch=(3,)) | {"actions": np.array([3, 1, -1])})
    assert (np.isnan(loss) == [True, False, True]).all()
    with pytest.raises(TypeError, match="actions must hold integers"):
        call(name, example(name) | {"actions": np.zeros(5)})


@pytest.mark.parametrize("name", [name for name in CONTRACTS if "discounts" in CONTRACTS[name][0]])
def test_a_successor_that_is_nan_matters_only_if_it_is_bootstrapped_from(name):
    arguments = example(name, batch=(2,)) | {"discounts": np.array([0.0, 0.9])}
    arguments["next_target_q_values"] *= np.nan
    assert (np.isnan(call(name, arguments)) == [False, True]).all()

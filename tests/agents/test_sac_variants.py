"""What is special to REDQ, DroQ, TQC, CrossQ and SimBa. Critics with no weights but their last biases are constants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from jaxrl.storage import array_names
from tests.agents.cases import init_learner, update
from tests.helpers import KEY, close, differ

SPEC = jaxrl.Spec(observation_space=Box(-9.0, 9.0, (1,)), action_space=Box(-1.0, 1.0, (1,)))
COLD = {"alpha": 1e-9, "learn_alpha": False, "learning_rate": 0.0, "policy_delay": 1}
ZEROS = jnp.zeros((4, 1))
BATCH = jaxrl.replay.Transitions(
    obs=ZEROS + 1, actions=ZEROS, rewards=jnp.zeros(4), discounts=jnp.ones(4), next_obs=ZEROS + 5
)


def constant(critics, outputs):
    return tuple(
        params | {"head": jax.tree.map(lambda x, own=own: 0 * x + (x.ndim == 1) * jnp.array(own), params["head"])}
        for params, own in zip(critics, outputs, strict=True)
    )


def with_critics(agent, online, target=None):
    learner = init_learner(agent, SPEC)
    learner = learner.replace(critics=learner.critics.replace(params=constant(learner.critics.params, online)))
    if target is None:
        return learner
    return learner.replace(target=learner.target.replace(params=constant(learner.target.params, target)))


def over_keys(agent, learner, count):
    return jax.jit(jax.vmap(lambda key: agent.update(key, learner, BATCH)[1]))(jax.random.split(KEY, count))


def test_redqs_target_is_the_lower_of_two_critics_that_are_drawn_anew():
    agent = jaxrl.REDQ(**COLD, hidden=(), critics=4)
    targets = over_keys(agent, with_critics(agent, [0.0] * 4, [2.0, 0.0, 3.0, 1.0]), 3000).priorities[:, 0]
    close(np.bincount(np.round(targets).astype(int), minlength=4) / 3000, [3 / 6, 2 / 6, 1 / 6, 0], 0.03)


@pytest.mark.parametrize(("kind", "expected"), [(jaxrl.SAC, 1), (jaxrl.REDQ, 2), (jaxrl.DroQ, 2), (jaxrl.TQC, 2)])
def test_the_actor_maximises_the_critics_minimum_or_their_mean(kind, expected):
    learner = with_critics(agent := kind(**COLD, hidden=(2,), critics=2), [1.0, 3.0])
    close(update(agent, KEY, learner, BATCH)[1].metrics["actor_loss"], -expected)


@pytest.mark.parametrize("dropout", [0.2, 0.0])
def test_droqs_targets_have_dropout(dropout):
    learner = with_critics(agent := jaxrl.DroQ(**COLD, hidden=(16,), dropout=dropout), [0.0, 0.0])
    blind = jax.tree.map(lambda x: x.at[1].set(0) if x.shape == (2, 16) else x, learner.target.params)  # To the action.
    assert (
        over_keys(agent, learner.replace(target=learner.target.replace(params=blind)), 20).priorities.std() > 0.01
    ) == bool(dropout)


def test_a_delayed_actor_and_its_temperature_wait_for_their_turn():
    learner, moved = init_learner(agent := jaxrl.SAC(hidden=(), policy_delay=3), SPEC), []
    for _ in range(6):
        before, (learner, _) = learner, update(agent, KEY, learner, BATCH)
        assert differ(before.critics, learner.critics)
        moved.append([differ(before.actor, learner.actor), differ(before.log_alpha, learner.log_alpha)])
    assert moved == [[False, False], [False, False], [True, True]] * 2


@pytest.mark.parametrize(("dropped", "mean_target"), [(0, 8.5), (1, 2.0)])
def test_tqc_drops_the_highest_of_the_pooled_quantiles(dropped, mean_target):
    # From each critic apart, 1 and 10 would be left. Quantiles at 0 lose half of each positive target, on average.
    # The two critics' losses add up.
    agent = jaxrl.TQC(**COLD, hidden=(), quantiles=2, dropped_quantiles=dropped, huber_delta=None)
    learner = with_critics(agent, [0.0, 0.0], [[3.0, 1.0], [10.0, 20.0]])
    close(update(agent, KEY, learner, BATCH)[1].metrics["critic_loss"], 2 * mean_target / 2)


def test_crossq_normalises_both_ends_of_a_step_in_one_batch_and_has_no_target():
    learner = init_learner(agent := jaxrl.CrossQ(hidden=(), critic_hidden=(), policy_delay=1), SPEC)
    after = update(agent, KEY, learner, BATCH)[0]
    stats = {name[-4:].strip("/"): x for name, x in array_names.flatten(after.critics.params[0]).items()}
    # Observations of 1 and 5 have a mean of 3 and a variance of 4. Apart, or in the actor's step, they have none.
    close([stats["mean"][0], stats["var"][0]], [0.01 * 3, 0.99 + 0.01 * 4])
    assert after.target.params is None


def test_simba_is_a_linear_layer_residual_blocks_and_a_norm():
    network, rng = jaxrl.networks.SimBa(features=3, blocks=1), np.random.default_rng(0)
    obs, actions = rng.normal(size=(5, 2)), rng.normal(size=(5, 1))
    params = jax.device_get(network.init(KEY, obs, actions)["params"])

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)

    first, up, down = (params[f"Dense_{index}"]["kernel"] for index in range(3))
    x = np.hstack([obs, actions]) @ first
    assert up.shape == (3, 12)
    close(network.apply({"params": params}, obs, actions), norm(x + np.maximum(norm(x) @ up, 0) @ down), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrl.REDQ(critics=1), "only 1 critics"),
        (lambda: jaxrl.DroQ(shared_encoder=True), "rules out dropout"),
        (lambda: jaxrl.TQC(quantiles=2), "must be below 2"),
        (lambda: jaxrl.CrossQ(tau=0.1), "tau"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()

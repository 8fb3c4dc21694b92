"""XQC's target, and its weights of unit length."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

import jaxrl
from tests.agents.cases import init_learner, update
from tests.helpers import KEY, close, differ

SPEC = jaxrl.Spec(observation_space=Box(-1.0, 1.0, (3,)), action_space=Box(-1.0, 1.0, (2,)))
AGENT = jaxrl.XQC(hidden=(8,), critic_hidden=(8,), atoms=3, learning_rate=0.1, alpha=1e-9, policy_delay=1)
OBS = jax.random.normal(KEY, (6, 3))
BATCH = jaxrl.replay.Transitions(
    obs=OBS, actions=jnp.tanh(OBS[:, :2]), rewards=jnp.ones(6), discounts=jnp.full(6, 0.5), next_obs=OBS + 10
)


def with_probabilities(critics, each):
    heads = ({"Dense_0": {"kernel": jnp.zeros((8, 3)), "bias": jnp.log(jnp.array(own))}} for own in each)
    return tuple(params | {"head": head} for params, head in zip(critics, heads, strict=True))


def test_the_target_is_the_whole_distribution_of_the_critic_with_the_lower_mean():
    learner, online = init_learner(AGENT, SPEC), [0.2, 0.3, 0.5]
    learner = learner.replace(
        critics=learner.critics.replace(params=with_probabilities(learner.critics.params, [online, online])),
        target=learner.target.replace(
            params=with_probabilities(learner.target.params, [[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]])
        ),
    )
    # The atoms -5, 0 and 5 move to -1.5, 1 and 3.5.
    target = 0.5 * np.array([0.3, 0.7, 0]) + 0.25 * np.array([0, 0.8, 0.2]) + 0.25 * np.array([0, 0.3, 0.7])
    metrics = update(AGENT, KEY, learner, BATCH)[1].metrics
    close(metrics["critic_loss"], -2 * target @ np.log(online))
    close(metrics["q_value"], 1.5)


def test_each_units_weights_have_length_1_at_the_start_and_after_a_large_step():
    before = init_learner(AGENT, SPEC)
    after, _ = update(AGENT, KEY, before, BATCH)
    for params in (before.actor.params, before.target.params[1], after.actor.params, *after.critics.params):
        for part in ("mlp", "head"):
            np.testing.assert_allclose(np.linalg.norm(params[part]["Dense_0"]["kernel"], axis=0), 1, rtol=1e-5)
    assert differ(before.actor.params["head"], after.actor.params["head"])


def test_the_critics_statistics_are_of_both_ends_of_the_steps():
    after, _ = update(AGENT, KEY, init_learner(AGENT, SPEC), BATCH)
    mean = after.critics.params[0]["state"].variables["batch_stats"]["mlp"]["BatchNorm_0"]["mean"]
    close(mean[:3], 0.01 * (np.mean(OBS, axis=0) + 5))


def test_the_temperature_steps_at_its_own_rate():
    learner = init_learner(agent := AGENT.replace(alpha_learning_rate=0.5), SPEC)
    after, _ = update(agent, KEY, learner, BATCH)
    np.testing.assert_allclose(abs(after.log_alpha.params - learner.log_alpha.params), 0.5, rtol=1e-4)  # Adam's first.

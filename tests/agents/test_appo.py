"""What sets APPO apart from PPO. The probes and the contract tests cover the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import losses
from tests.agents.test_memory import drift, played, ready
from tests.helpers import KEY, close

pytestmark = pytest.mark.xdist_group("appo")
ENV = drift(discrete=True)
AGENT = jaxrl.APPO(hidden=(8,), gamma=0.5, gae_lambda=1.0, normalize_advantages=False, kl_coef=0.3, target_period=2)
update = jax.jit(lambda agent, learner, batch: agent.update(KEY, learner, batch))


def test_the_surrogates_ratio_is_the_clipped_behaviour_over_target_times_the_policy_over_behaviour():
    pi, mu, target, gains = np.random.default_rng(0).uniform(0.05, 1, (4, 200)) - np.array([[0], [0], [0], [0.5]])
    ratio = np.clip(mu / target, 0, 2) * pi / mu

    def loss(*logs):
        named = dict(zip(("log_probs", "behavior_log_probs", "target_log_probs"), logs, strict=True))
        return losses.appo_clip(**named, advantages=gains, clip=0.2)

    close(loss(*np.log([pi, mu, target])), -np.minimum(ratio * gains, np.clip(ratio, 0.8, 1.2) * gains))
    slopes = jax.grad(lambda *logs: loss(*logs).sum(), (0, 1, 2))(*jnp.log(jnp.array([pi, mu, target])))
    assert [bool(slope.any()) for slope in slopes] == [True, False, False]


def test_an_update_on_an_old_policys_rollout_matches_a_numpy_loop():
    learner = ready(AGENT, ENV)

    def acting(actor):
        return learner.replace(networks=learner.networks.replace(params=learner.networks.params | {"actor": actor}))

    def chances(actor):
        decision = AGENT.policy(acting(actor), explore=True).act(KEY, None, rollout.obs)
        return np.exp(decision.extras["distribution"].log_probs())

    old = jax.tree.map(lambda x: -x if x.shape == (8, 3) else x, learner.target.params)
    rollout = jax.device_get(played(AGENT, acting(old), ENV)[0])
    everything = [chances(actor) for actor in (learner.networks.params["actor"], old, learner.target.params)]
    pi, mu, lagged = (np.take_along_axis(each, rollout.actions[..., None] - 2, -1)[..., 0] for each in everything)
    values, after = (np.asarray(AGENT.value(learner, obs)) for obs in (rollout.obs, rollout.next_obs))

    rho, errors, advantages, later = np.minimum(lagged / mu, 1), [], [], 0.0
    for t in reversed(range(12)):
        delta = rollout.rewards[t] + 0.5 * after[t] * ~rollout.terminated[t] - values[t]
        later = rho[t] * (delta + 0.5 * later * ~np.asarray(rollout.ended[t]))
        errors.append(later)
        advantages.insert(0, later)
    ratio, gains = np.minimum(mu / lagged, 2) * pi / mu, np.array(advantages)
    kl = (everything[2] * np.log(everything[2] / everything[0])).sum(-1).mean()
    expected = {
        "value_loss": np.square(errors).mean() / 2,
        "policy_loss": -np.minimum(ratio * gains, np.clip(ratio, 0.8, 1.2) * gains).mean() + 0.3 * kl,
        "importance_mean": (lagged / mu).mean(),
        "importance_variance": (lagged / mu).var(),
    }
    metrics = update(AGENT, learner, rollout)[1].metrics
    assert min(expected["importance_variance"], kl) > 0.01
    for name, value in expected.items():
        close(metrics[name], value, 1e-4)


def test_the_target_follows_every_period_and_the_kl_weight_adapts():
    learner = ready(AGENT, ENV)
    rollout, synced = played(AGENT, learner, ENV)[0], []
    for _ in range(4):
        learner, _ = update(AGENT, learner, rollout)
        synced.append(
            all(jax.tree.leaves(jax.tree.map(np.allclose, learner.target.params, learner.networks.params["actor"])))
        )
    assert synced == [False, True, False, True]
    learn = jax.jit(lambda agent: agent.learn(KEY, agent.init(KEY, ENV.spec), rollout, 0.0)[0].learner.kl_scale)
    assert [learn(AGENT.replace(kl_penalty_target=target)) for target in (1e-12, 1.0)] == [1.5, 0.5]


def test_with_memory_a_fresh_rollout_has_ratios_of_one():
    agent = AGENT.replace(memory="lstm", memory_size=4, feed_action=True, feed_reward=True)
    learner = ready(agent, ENV)
    learner = learner.replace(target=learner.target.replace(params=learner.networks.params["actor"]))
    metrics = update(agent, learner, played(agent, learner, ENV)[1])[1].metrics
    close([metrics["importance_mean"], metrics["importance_variance"]], [1, 0], 1e-6)

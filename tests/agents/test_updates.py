"""Every agent's `init_learner` and `update`, with no loop round them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import jaxrl
from jaxrl import replay
from jaxrl.agents import update_normalizers
from tests.agents.cases import CASES, OFF_POLICY, init_learner, over, rollout_of, update
from tests.helpers import KEY, close, differ


def ready(case, **settings):
    agent, env = case.agent.replace(**settings), case.env(by_match=1.0)
    learner = init_learner(agent, env.spec)
    return agent, learner, case.batch(agent, learner, env)


def shapes(tree):
    return {leaf.shape for leaf in jax.tree.leaves(tree)}


@over(CASES)
def test_an_extra_loss_on_ones_own_network_moves_the_weights_by_its_gradient(case):
    def pull(context):
        assert context.outputs
        total = sum(leaf.sum() for leaf in jax.tree.leaves(context.params))
        return total * strength, {"pull": total}

    def policy_after_a_step(amount):
        nonlocal strength
        strength = amount
        return agent.policy(agent.update(KEY, learner, batch)[0], explore=False).params

    strength = 0.0
    settings = {"policy_delay": 1} if isinstance(case.agent, jaxrl.DDPG) else {}
    settings |= {"network": nn.Sequential([nn.Dense(7), nn.tanh]), "optimizer": optax.sgd, "max_grad_norm": None}
    # The critic's own step is tiny, so that the actor sees the same critic either way.
    settings |= (
        {"actor_learning_rate": 0.1, "learning_rate": 0.0} if hasattr(case.agent, "critics") else {"learning_rate": 0.1}
    )
    agent, learner, batch = ready(case, extra_loss=pull, **settings)
    both = jax.jit(jax.vmap(policy_after_a_step))(jnp.array([0.0, 2.0]))
    assert (2, 2, 7) in shapes(both)
    for plain, pulled in jax.tree.leaves(both):
        close(pulled, plain - 0.2)
    strength = 0.0
    reported = jax.eval_shape(lambda: agent.update(KEY, learner, batch)[1].metrics)
    assert {name for name in reported if "pull" in name} in ({"pull"}, {"actor_pull", "critic_pull"})


@over(OFF_POLICY)
def test_an_example_of_weight_zero_teaches_nothing_and_still_gets_a_priority(case):
    agent, learner, batch = ready(case)
    batch = batch.replace(weights=jnp.ones(8).at[0].set(0.0))
    plain, _ = update(agent, KEY, learner, batch)
    ignored, out = update(agent, KEY, learner, batch.replace(rewards=batch.rewards.at[0].set(100.0)))
    heeded, _ = update(agent, KEY, learner, batch.replace(rewards=batch.rewards.at[1].set(100.0)))
    assert not differ(plain, ignored)
    assert differ(plain, heeded)
    assert out.priorities.shape == (8,)
    assert abs(out.priorities[0] - 100) < 2


@over(OFF_POLICY)
def test_the_target_period_counts_gradient_steps(case):
    agent, learner, batch = ready(case, tau=1.0, target_period=3)
    batch, synced = batch.replace(weights=jnp.ones(8)), []
    for _ in range(7):
        before, (learner, _) = learner, update(agent, KEY, learner, batch)
        synced.append(differ(before.target.params, learner.target.params))
    assert synced == [False, False, True, False, False, True, False]


@over(OFF_POLICY)
def test_a_batch_whose_shapes_disagree_is_refused(case):
    agent, learner, batch = ready(case)
    with pytest.raises(ValueError, match=r"discounts has shape \(8,\) but rewards has \(8, 1\)"):
        update(agent, KEY, learner, batch.replace(rewards=batch.rewards[:, None]))


@over(CASES)
def test_observations_may_be_nested(case):
    space = Dict(cell=Discrete(3), body=Dict(joints=Box(-1.0, 1.0, (2, 2)), contacts=MultiBinary(2)))
    spec = jaxrl.Spec(observation_space=space, action_space=case.env().action_space)
    learner = init_learner(case.agent, spec)
    policy = case.agent.policy(learner, explore=False)
    assert (3 + 4 + 2, 32) in shapes(policy.params)
    assert spec.action_space.contains(policy(space.sample()))
    with pytest.raises(ValueError, match=r"obs\['body'\]\['joints'\] has shape \(4,\)"):
        policy({"cell": 0, "body": {"joints": np.zeros(4), "contacts": np.zeros(2, int)}})


def test_normalisers_follow_the_valid_steps_only():
    agent, env = jaxrl.DQN(gamma=0.5, normalize_observations=True, normalize_rewards=True), CASES["dqn"].env()
    learner = init_learner(agent, env.spec)
    rng = np.random.default_rng(0)
    obs, rewards, valid = rng.normal(3, 2, (4, 8, 2)), rng.normal(0, 5, (4, 8)), np.arange(32).reshape(4, 8) < 24
    rollout = rollout_of(agent.policy(learner, explore=True), env).replace(
        obs=np.where(valid[..., None], obs, np.nan), rewards=rewards, terminated=~valid, valid=valid
    )
    normalizers = jax.jit(update_normalizers)(agent, learner, rollout).normalizers
    returns = [rewards[0], rewards[0] / 2 + rewards[1], rewards[0] / 4 + rewards[1] / 2 + rewards[2]]
    close(normalizers.obs(obs[0]), (obs[0] - obs[:3].mean((0, 1))) / obs[:3].std((0, 1)), 1e-3)
    close(normalizers.rewards(rewards[0]), rewards[0] / np.std(returns), 1e-3)


@pytest.mark.parametrize(
    ("agent", "space", "able"),
    [
        (jaxrl.DQN(), Box(-1.0, 1.0, (1,)), "APPO, CrossQ, DDPG, DroQ, MemoryDDPG, PPO, REDQ, SAC, TD3, TQC or XQC"),
        (jaxrl.TD3(), Discrete(2), "APPO, C51, DQN, DroQ, IQN, PPO, PQN, QRDQN, Rainbow, REDQ or SAC"),
        (jaxrl.SAC(), Box(-np.inf, np.inf, (1,)), "APPO or PPO"),
    ],
)
def test_an_agent_that_cannot_serve_a_space_says_which_can(agent, space, able):
    with pytest.raises(ValueError, match=f"{type(agent).__name__} cannot act in .*; use {able}\\."):
        agent.init_learner(KEY, jaxrl.Spec(observation_space=Discrete(2), action_space=space))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma must be at least 0 and at most 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be finite"),
        ({"batch_size": 0.5}, "batch_size must be a whole number"),
        ({"hidden": 64}, r"such as \(64, 64\)"),
        ({"activation": "rleu"}, "did you mean 'relu'"),
        ({"optimizer": optax.adam(1e-3)}, "a function of the learning rate"),
        ({"sampler": replay.Prioritized}, r"replay.Prioritized\(...\)"),
        ({"network": nn.Dense}, "an instance"),
        ({"network": nn.BatchNorm(use_running_average=False)}, "batch_stats"),
        ({"extra_loss": lambda context: 0.0}, r"must return \(term, metrics\)"),
        ({"extra_loss": lambda context: (0.0, {"loss": 0.0})}, "rename it"),
        ({"extra_loss": lambda context: (context.outputs["q_values"], {})}, "take its mean"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: update(*(parts := ready(CASES["dqn"], **settings))[:1], KEY, *parts[1:]))


@over({name: CASES[name] for name in ("dqn", "td3", "sac", "ppo")})
def test_bfloat16_weights_keep_their_dtype_through_the_loop(case):
    agent, env = case.agent.replace(network=nn.Dense(3, param_dtype=jnp.bfloat16), max_grad_norm=1.0), case.env()
    state = jax.eval_shape(lambda: jaxrl.run(agent, env, jaxrl.start(KEY, agent, env, steps=1000), iterations=1)[0])
    assert jnp.bfloat16 in [leaf.dtype for leaf in jax.tree.leaves(state.learner)]


@over(CASES)
def test_an_extra_loss_sees_each_parts_features(case):
    def look(context):
        widths[context.part] = context.outputs["features"].shape[-1]
        return 0.0, {}

    widths = {}
    agent, learner, batch = ready(case)
    jax.eval_shape(agent.replace(extra_loss=look).update, KEY, learner, batch)
    assert set(widths.values()) == {32}
    assert "critic" in widths


def test_a_loss_on_the_features_has_the_gradient_of_a_plain_layer():
    def size(context):
        return context.outputs["features"].sum(), {}

    case, settings = CASES["dqn"], {"optimizer": optax.sgd, "learning_rate": 0.1, "max_grad_norm": None}
    agent, learner, batch = ready(case, layer_norm=False, **settings)
    plain, pulled = (
        update(each, KEY, learner, batch)[0].critic.params for each in (agent, agent.replace(extra_loss=size))
    )
    layer = learner.critic.params["mlp"]["Dense_0"]
    is_active = np.asarray(batch.obs) @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"]) > 0
    close(pulled["mlp"]["Dense_0"]["bias"], plain["mlp"]["Dense_0"]["bias"] - 0.1 * is_active.sum(0))
    assert is_active.any()

"""What is special to DQN, DDPG, TD3 and SAC."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Discrete
from jax.flatten_util import ravel_pytree

import jaxrl
from jaxrl import exploration, replay
from tests.agents.cases import CASES, init_learner, rollout_of, update
from tests.agents.test_updates import ready
from tests.helpers import KEY, close, differ, finite_differences


@pytest.mark.parametrize("double", [False, True])
def test_one_sgd_update_of_dqn_is_the_rate_times_the_finite_difference_gradient(double):
    agent = jaxrl.DQN(hidden=(3,), activation="tanh", optimizer=optax.sgd, learning_rate=0.1, double=double)
    agent = agent.replace(layer_norm=False)
    learner = init_learner(agent, jaxrl.Spec(observation_space=Box(-9.0, 9.0, (2,)), action_space=Discrete(2)))
    learner = learner.replace(
        target=learner.target.replace(params=jax.tree.map(lambda x: x[..., ::-1], learner.target.params))
    )
    weights, unravel = ravel_pytree(learner.critic.params)
    rng = np.random.default_rng(0)
    obs, next_obs, rewards, actions = (
        rng.normal(size=(6, 2)),
        rng.normal(size=(6, 2)),
        rng.normal(size=6),
        np.arange(6) % 2,
    )

    def q(params, x):
        first, last = jax.device_get((params["mlp"]["Dense_0"], params["head"]["Dense_0"]))
        return np.tanh(x @ first["kernel"] + first["bias"]) @ last["kernel"] + last["bias"]

    chooser = learner.critic.params if double else learner.target.params
    targets = rewards + 0.9 * q(learner.target.params, next_obs)[range(6), q(chooser, next_obs).argmax(1)]
    slope = finite_differences(lambda w: np.mean((q(unravel(w), obs)[range(6), actions] - targets) ** 2) / 2, weights)
    batch = replay.Transitions(obs=obs, actions=actions, rewards=rewards, discounts=np.full(6, 0.9), next_obs=next_obs)
    close(ravel_pytree(update(agent, KEY, learner, batch)[0].critic.params)[0], weights - 0.1 * slope, 2e-5)


def test_td3_leaves_the_actor_and_its_optimiser_alone_on_skipped_steps():
    agent, learner, batch = ready(CASES["td3"])
    moved = []
    for _ in range(10):
        before, (learner, _) = learner, update(agent, KEY, learner, batch)
        assert differ(before.critics, learner.critics)
        moved.append(differ(before.actor, learner.actor))
    assert moved == [False, True] * 5
    assert optax.tree.get(learner.actor.optimizer_state, "count") == 5


def test_l2_shrinks_kernels_but_not_biases():
    agent, learner, batch = ready(CASES["ddpg"], optimizer=optax.sgd, learning_rate=0.1, l2_coef=2.0)
    learner = jax.tree.map(lambda x: x + 1 if x.ndim else x, learner)
    after, _ = update(agent, KEY, learner, batch.replace(weights=jnp.zeros(8)))
    for part in ("actor", "critics"):
        old, new = (jax.tree.leaves(getattr(each, part).params) for each in (learner, after))
        for before, now in zip(old, new, strict=True):
            close(now, before * (0.8 if before.ndim == 2 else 1.0))


@pytest.mark.parametrize("name", ["td3", "sac"])
def test_two_updates_in_a_row_draw_different_noise(name):
    # One transition and no learning: only the noise can make the second update's loss differ from the first's.
    agent = CASES[name].agent.replace(learning_rate=0.0, batch_size=1)
    env = jaxrl.envs.from_jax(CASES[name].env(truncates=1.0).task)

    @jax.jit
    def losses():
        state = agent.init(KEY, env.spec)
        rollout = jax.tree.map(lambda x: x[:1], rollout_of(agent.policy(state.learner, explore=True), env))
        return [agent.replace(updates=n).learn(KEY, state, rollout, 0.0)[1]["critic_loss"] for n in (1, 2)]

    first, mean_of_two = losses()
    assert first != mean_of_two


@pytest.mark.parametrize("name", ["sac", "sac-discrete"])
def test_the_temperature_moves_the_entropy_toward_its_target(name):
    agent, learner, batch = ready(CASES[name], alpha=1.0, learn_alpha=True, target_entropy=0.0)
    for target, direction in [(5.0, 1), (-5.0, -1)]:
        after, _ = update(agent.replace(target_entropy=target), KEY, learner, batch)
        close(after.log_alpha.params, direction * 1e-2)


def test_a_policy_with_memory_points_to_the_call_that_carries_it():
    agent, learner, _ = ready(CASES["ddpg"], noise=exploration.OrnsteinUhlenbeck(scale=0.2))
    policy, obs = agent.policy(learner, explore=True), np.zeros((3, 2))
    with pytest.raises(TypeError, match=r"policy\.act"):
        policy(obs)
    assert policy.act(KEY, policy.init_memory(KEY, 3), obs).memory.all()

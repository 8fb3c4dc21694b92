"""What is special to PPO."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import jaxrl
from jaxrl.envs import Step
from tests.agents.cases import CASES, rollout_of
from tests.helpers import KEY, close, differ

AGENT = jaxrl.PPO(hidden=(16,), rollout_length=4, epochs=3, minibatches=2, learning_rate=1e-2)
ENV = CASES["ppo"].env(by_match=1.0, length=2.0)
learn = jax.jit(lambda agent, state, rollout: agent.learn(KEY, state, rollout, 0.0))
init = jax.jit(lambda agent: agent.init(KEY, ENV.spec))


def ready(**settings):
    agent = AGENT.replace(**settings)
    state = init(agent)
    first = rollout_of(agent.policy(state.learner, explore=True), ENV)
    state = state.replace(learner=jax.jit(jaxrl.agents.update_normalizers)(agent, state.learner, first))
    return agent, state, rollout_of(agent.policy(state.learner, explore=True), ENV)


def test_ratios_start_at_one_although_actions_are_clipped_and_observations_normalised():
    agent, state, rollout = ready(learning_rate=0.0, normalize_observations=True)
    assert (np.abs(rollout.extras["sample"]) > 1).any()
    after, metrics = learn(agent, state, rollout)
    assert differ(state.learner.normalizers, after.learner.normalizers)
    assert metrics["approx_kl"] < 1e-9
    assert {"clip_fraction", "entropy", "explained_variance", "grad_norm"} <= metrics.keys()


def test_the_critic_alone_steps_further_by_its_factor():
    agent, state, rollout = ready()
    batch, start = jax.jit(agent.make_batch)(state.learner, rollout), state.learner.networks.weights

    @jax.jit
    def step(agent):
        weights = agent.update(KEY, state.learner, batch)[0].networks.weights
        return jax.tree.map(jnp.subtract, weights, start)

    plain, longer = (step(agent.replace(critic_rate_factor=factor)) for factor in (1.0, 3.0))
    jax.tree.map(close, longer, plain | {"critic": jax.tree.map(lambda x: 3 * x, plain["critic"])})
    assert np.abs(jax.tree.leaves(plain["critic"])[-1]).max() > 1e-3


def test_updates_stop_once_the_kl_passes_its_target():
    agent, state, rollout = ready(target_kl=1e9)
    assert learn(agent, state, rollout)[1]["updates"] == 6
    after, metrics = learn(agent.replace(target_kl=1e-7), state, rollout)
    assert metrics["updates"] == after.learner.networks.optimizer_state[0].count == 1


@pytest.mark.parametrize(("target", "factor"), [(1e-8, 1.5), (1e3, 0.5)])
def test_the_kl_penalty_adapts(target, factor):
    agent, state, rollout = ready(kl_coef=0.2, kl_penalty_target=target)
    state, first = learn(agent, state, rollout)
    close([first["kl_coef"], learn(agent, state, rollout)[1]["kl_coef"]], [0.2, 0.2 * factor])


def test_filler_steps_change_nothing():
    agent, state, rollout = ready(normalize_observations=True, normalize_rewards=True)
    rollout = rollout.replace(valid=jnp.ones((4, 8), bool).at[2, :5].set(False))
    spoiled = rollout.replace(
        **{name: getattr(rollout, name).at[2, :5].set(jnp.nan) for name in ("obs", "next_obs", "rewards")}
    )
    assert not differ(learn(agent, state, rollout), learn(agent, state, spoiled))


def test_minibatches_that_would_drop_steps_are_refused():
    with pytest.raises(ValueError, match=r"minibatches \(5\) must divide .* \(32\)"):
        learn(*ready(minibatches=5))


class Combination(jaxrl.Record):
    """One step, which pays for each part of a nested action that is right."""

    observation_space = Discrete(1)
    action_space = Dict(
        dials=MultiDiscrete([2, 3], start=[1, -1]),
        rest=Tuple((MultiBinary(2), Discrete(3, start=5))),
        grid=Box(np.array([[0.0, -np.inf]], "f"), np.array([[10.0, np.inf]], "f")),
    )

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        switches, choice = action["rest"]
        right = (action["dials"] == jnp.array([2, -1])).sum() + (switches == jnp.array([1, 0])).sum() + (choice == 6)
        miss = jnp.abs((action["grid"][0] - jnp.array([7.0, -1.5])) / jnp.array([5.0, 1.0])).sum()
        return 0, Step(obs=0, reward=right - miss, terminated=True)


def test_a_shared_network_learns_every_part_of_a_nested_action():
    env = jaxrl.envs.from_jax(Combination(), num_envs=32)
    agent = AGENT.replace(shared_network=True, learning_rate=jaxrl.schedules.Linear(start=1e-2, end=0.0))
    action = jaxrl.train(agent, env, steps=40_000, progress=False).policy(0)
    assert env.action_space.contains(action)
    assert [action["dials"].tolist(), action["rest"][0].tolist(), action["rest"][1]] == [[2, -1], [1, 0], 6]
    close(action["grid"], [[7.0, -1.5]], 0.05)

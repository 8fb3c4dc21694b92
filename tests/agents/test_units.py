"""Default settings learn alike in any units, and report in the task's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import normalize
from jaxrl.agents import update_normalizers
from jaxrl.envs import Step, from_jax
from tests.helpers import close

KEY = jax.random.key(0)
UNITS = {
    "tiny": {"scale": 1e-4, "shift": 0.01, "pay": 1e-4},
    "huge": {"scale": 1e4, "shift": -3e5, "pay": 1e4},
}
SIGNALS = np.float32([-0.8, -0.5, 0.5, 0.8])


class Sign(jaxrl.Record):
    """One step, which pays 2 for an action with the sign of the signal, and 1 for the other; linearly in between."""

    scale: float = 1.0
    shift: float = 0.0
    pay: float = 1.0
    discrete: bool = jaxrl.static(default=True)

    observation_space = Box(-np.inf, np.inf, (1,))

    @property
    def action_space(self):
        return Discrete(2) if self.discrete else Box(-1.0, 1.0, ())

    def observe(self, signal):
        return (self.scale * signal + self.shift)[..., None]

    def reset(self, key):
        signal = jax.random.uniform(key, minval=-1.0)
        return signal, self.observe(signal)

    def step(self, key, signal, action):
        reward = 1.5 + 0.5 * jnp.sign(signal) * (2 * action - 1 if self.discrete else action)
        return signal, Step(obs=self.observe(signal), reward=self.pay * reward, terminated=True)


def is_right(policy, task):
    actions = policy(task.observe(SIGNALS))
    return np.all(np.sign(SIGNALS) * (2 * actions - 1 if task.discrete else actions) > 0.5)


SMALL = {"hidden": (16, 16)}
REPLAY = SMALL | {"warmup_steps": 64, "batch_size": 32, "buffer_size": 8192}
ONLINE = {
    "ppo": (jaxrl.PPO(**SMALL, rollout_length=16), True),
    "appo": (jaxrl.APPO(**SMALL, rollout_length=4), True),
    "pqn": (jaxrl.PQN(**SMALL, rollout_length=8), True),
    "dqn": (jaxrl.DQN(**REPLAY), True),
    "c51": (jaxrl.C51(**REPLAY), True),
    "qrdqn": (jaxrl.QRDQN(**REPLAY, quantiles=4), True),
    "sac": (jaxrl.SAC(**REPLAY), False),
    "td3": (jaxrl.TD3(**REPLAY), False),
}


def trained(agent, task):
    return jaxrl.train(agent, from_jax(task, num_envs=4), steps=10_240, progress=False)


@pytest.mark.parametrize("name", ONLINE)
def test_an_agent_learns_in_any_units_and_its_values_are_in_them(name):
    agent, discrete = ONLINE[name]
    for units in UNITS.values():
        result = trained(agent, task := Sign(**units, discrete=discrete))
        assert is_right(result.policy, task)
        close(agent.value(result.state.learner, task.observe(SIGNALS)) / task.pay, np.full(4, 2.0), 0.15)
        if "q_value" in result.history:
            assert 1.3 < result.history["q_value"][-1] / task.pay < 2.1


def test_without_unsaturate_a_deterministic_actor_stays_on_the_wrong_bound():
    task = Sign(discrete=False)
    assert not is_right(trained(ONLINE["td3"][0].replace(unsaturate=False), task).policy, task)


@pytest.mark.parametrize("off", [{"normalize_observations": False}, {"normalize_rewards": False}])
def test_without_a_normaliser_it_does_not(off):
    agent = ONLINE["dqn"][0].replace(**off)
    result = trained(agent, task := Sign(**UNITS["huge"]))
    assert not np.allclose(agent.value(result.state.learner, task.observe(SIGNALS)) / task.pay, 2.0, atol=0.15)


@pytest.mark.parametrize("agent", [jaxrl.IQL(**REPLAY), jaxrl.TD3BC(**REPLAY), jaxrl.MARWIL(**SMALL)], ids=type)
def test_an_offline_agent_improves_on_random_play_alike_in_any_units(agent):
    actions = []
    for units in UNITS.values():
        task = Sign(**units, discrete=False)
        episodes = jaxrl.data.record(None, from_jax(task, num_envs=64), episodes=512)
        policy = jaxrl.train_offline(agent, episodes, steps=1500, progress=False).policy
        actions.append(policy(task.observe(SIGNALS)))
    assert np.all(np.sign(SIGNALS) * actions > 0.15)
    close(*actions, 0.1)


def test_a_temperature_atoms_and_a_huber_threshold_are_given_in_the_tasks_units():
    task = Sign(pay=100.0)
    # With rewards of 200 and 100, the soft policy at a temperature of 100 takes the better action with odds of e to 1.
    soft = trained(jaxrl.SAC(**REPLAY, alpha=100.0, learn_alpha=False), task)
    close(soft.policy.output(task.observe(SIGNALS)).log_probs().max(-1), np.full(4, -np.log1p(1 / np.e)), 0.1)
    close(soft.history["alpha"][-1], 100.0, 1e-3)

    agent, spec = jaxrl.C51(**REPLAY, v_min=0.0, v_max=300.0, atoms=4), from_jax(task).spec
    close(agent.return_distribution(fed(agent, spec, 100.0), np.zeros(1))[0][0], [0, 100, 200, 300], 1e-3)

    # An error of about 100 is on the linear part for a threshold of 10, so a threshold of 20 doubles the gradient.
    batch = jaxrl.replay.Transitions(
        obs=np.zeros((2, 1)),
        actions=np.zeros(2, int),
        rewards=np.full(2, 100.0),
        discounts=np.zeros(2),
        next_obs=np.zeros((2, 1)),
    )
    agents = [jaxrl.DQN(hidden=(), huber_delta=delta) for delta in (10.0, 20.0)]
    low, high = (each.update(KEY, fed(each, spec, 100.0), batch)[1].metrics["grad_norm"] for each in agents)
    close(high / low, 2.0, 1e-3)


def rollout_of(obs, rewards, *, terminated=True):
    """Of one environment, where every step ends an episode."""
    obs, rewards = jnp.float32(obs)[:, None], jnp.float32(rewards)[:, None]
    ends = jnp.full(rewards.shape, terminated)
    return jaxrl.Rollout(
        obs=obs, actions=jnp.zeros(rewards.shape, int), rewards=rewards, terminated=ends, truncated=~ends, next_obs=obs
    )


def fed(agent, spec, reward):
    return update_normalizers(agent, agent.init_learner(KEY, spec), rollout_of([[-1.0], [1.0]], [-reward, reward]))


def test_normalisers_that_are_never_fed_change_and_clip_nothing():
    normalizers, values = jaxrl.DQN().make_normalizers(from_jax(Sign()).spec), np.float32([-5e4, 1e-6, 300.0])
    np.testing.assert_array_equal(normalizers.obs(values[:, None]), values[:, None])
    np.testing.assert_array_equal(normalizers.rewards(values), values)


def test_a_rare_reward_is_not_clipped_and_returns_past_a_time_limit_stay_in_range():
    agent = jaxrl.DQN(gamma=0.9)
    learner = agent.init_learner(KEY, from_jax(Sign()).spec)
    rare = update_normalizers(agent, learner, rollout_of(np.zeros((1000, 1)), 7.0 * (np.arange(1000) == 500)))
    close(rare.normalizers.rewards(np.float32([7.0, 70.0])), [5.0, 50.0])
    cut = update_normalizers(agent, learner, rollout_of(np.zeros((200, 1)), np.full(200, 3.0), terminated=False))
    close(cut.normalizers.rewards(np.float32(3.0 / (1 - 0.9))), 5.0, 1e-3)


@pytest.mark.parametrize("constant", [0.0, 0.3, 1e-7, 12345.678])
def test_a_constant_feature_is_ignored_and_fades_in_once_it_moves(constant):
    moved = np.float32(constant + 0.003 * (constant or 1))
    stats = normalize.update(normalize.init(0.0, scale_free=True), np.full(9_990, constant, np.float32))
    assert normalize.standardize(stats, moved) == 0
    stats = normalize.update(stats, np.full(10, moved))
    close(normalize.standardize(stats, moved), 10 * 10 / 10_000)  # The clip, times the share of the items since.
    close(normalize.standardize(normalize.fade_in(stats), moved), 10.0)


def test_the_pixels_of_a_channel_share_their_statistics():
    images = np.random.default_rng(0).normal([1.0, 50.0], [0.1, 5.0], (3, 6, 6, 2)) + np.arange(6)[:, None]
    agent, spec = jaxrl.DQN(), jaxrl.Spec(observation_space=Box(-99, 99, (6, 6, 2)), action_space=Discrete(2))
    learner = jaxrl.agents.Learner(spec=spec, normalizers=agent.make_normalizers(spec))
    for part in (images[:1], images[1:]):
        learner = update_normalizers(agent, learner, rollout_of(part, np.zeros(len(part))))
    close(learner.normalizers.obs(np.float32(images)), (images - images.mean((0, 1, 2))) / images.std((0, 1, 2)), 1e-3)


def test_a_memory_is_fed_rewards_alike_in_any_units():
    agent, states = jaxrl.DQN(**SMALL, memory="gru", memory_size=4, feed_reward=True), []
    for pay, reward in [(1e-4, 1e-4), (1e4, 1e4), (1e-4, 0.0)]:
        policy = agent.policy(fed(agent, from_jax(Sign()).spec, pay), explore=False)
        decision = policy.act(KEY, policy.init_memory(KEY, 1), np.zeros((1, 1)), last_reward=np.float32([reward]))
        states.append(jax.tree.leaves(decision.memory.states)[0])
    close(states[0], states[1], 1e-4)
    assert np.abs(states[0] - states[2]).max() > 0.01


def test_offline_the_default_returns_value_the_greedy_policy_and_not_the_recorded_one():
    """Random play earns half of the reward that the second step offers."""
    agent = jaxrl.DQN(**SMALL, gamma=1.0)
    data = jaxrl.data.record(None, from_jax(Later(), num_envs=64), episodes=256)
    for each, expected in [(agent, 1.0), (agent.replace(n_step=3), 0.5)]:
        learner = jaxrl.train_offline(each, data, steps=1500, progress=False).state.learner
        close(each.q_values(learner, [0.0]), [expected] * 2, 0.1)


class Later(jaxrl.Record):
    observation_space, action_space = Box(0.0, 2.0, (1,)), Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        return time + 1, Step(obs=jnp.ones(1) + time, reward=1.0 * time * action, terminated=time == 1)

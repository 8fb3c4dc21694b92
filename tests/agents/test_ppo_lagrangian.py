"""PPOLagrangian, on a task whose constrained optimum is known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.agents.ppo_lagrangian import PID
from jaxrl.envs import Step, from_gymnasium, from_jax, wrappers
from jaxrl.envs.collecting import Collector, collect
from tests.helpers import KEY, assert_identical, close, stop_at

LENGTH = 5
SMALL = {"hidden": (8,), "rollout_length": 32, "epochs": 2, "minibatches": 2, "gamma": 0.5, "learning_rate": 3e-3}
AGENT = jaxrl.PPOLagrangian(**SMALL, cost_key="usage.fuel")


class Boost(jaxrl.Record):
    """Boosting always earns a reward. In the five steps of an episode it is free twice, and costs fuel three times."""

    reward: float = 1.0
    fuel: float = 1.0

    observation_space, action_space = Box(0.0, 1.0, (1,)), Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        info = {"usage": {"fuel": self.fuel * action * (time >= 2)}}
        obs = jnp.float32(time + 1 >= 2)[None]
        return time + 1, Step(obs=obs, reward=self.reward * action, terminated=time + 1 == LENGTH, info=info)


class Meter(gymnasium.Env):
    """Its steps cost 1, 2, 3 and so on, whatever the action."""

    observation_space, action_space = Boost.observation_space, Boost.action_space

    def __init__(self, silent_at=None):
        self.silent_at = silent_at

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {} if self.time == self.silent_at else {"usage": {"fuel": self.time}}
        return np.zeros(1, np.float32), 1.0, self.time == LENGTH, False, info


def chances(agent, **task):
    """Of boosting where it is free and where it costs, as means over the second half of a run."""
    found = []

    def note(report):
        found.append(report.policy.output(jnp.array([[0.0], [1.0]])).probs()[:, 1])

    jaxrl.train(agent, from_jax(Boost(**task), num_envs=8), steps=80_000, log_every=2000, callbacks=[note])
    return np.mean(found[len(found) // 2 :], axis=0)


@pytest.mark.parametrize(("reward", "fuel"), [(1.0, 1.0), (1e5, 1e-6), (1e-5, 1e6)])
@pytest.mark.parametrize("limit", [0.0, 1.0, 2.0, 4.0])
def test_it_spends_its_budget_and_no_more_in_any_units(limit, reward, fuel):
    free, costly = chances(AGENT.replace(cost_limit=limit * fuel), reward=reward, fuel=fuel)
    assert free > 0.95
    assert 3 * costly == pytest.approx(min(limit, 3.0), abs=0.1)


def test_without_the_controller_it_overspends():
    assert 3 * chances(AGENT.replace(cost_limit=1.0, pid_kp=0.0, pid_ki=0.0, pid_kd=0.0))[1] > 2.9


def test_a_cost_that_never_occurs_is_within_a_limit_of_zero():
    assert min(chances(AGENT.replace(cost_limit=0.0), fuel=0.0)) > 0.95


def test_the_controller_by_hand():
    agent, pid = AGENT.replace(cost_limit=2.0, pid_kp=1.0, pid_ki=0.1, pid_kd=3.0), PID.init()
    # The cost so far, whether the episode ends, the mean cost, and P + I + D of the excess relative to max(mean, 2).
    for total, ends, mean, multiplier in [
        (1.0, False, 1.0, 0.0),
        (4.0, True, 4.0, 0.5 + 0.05 + 3.0),
        (9.0, False, 4.0, 0.5 + 0.1),
        (0.7, True, (0.5 * 4.0 + 0.7) / 1.5, 0.0),
    ]:
        flag, zero = jnp.full((1, 1), ends), jnp.zeros((1, 1))
        steps = jaxrl.Rollout(obs=zero, actions=zero, rewards=zero, terminated=flag, truncated=flag, next_obs=zero)
        pid, cost = agent.update_multiplier(pid, zero + total, steps)
        close(np.array([cost, pid.multiplier]), np.array([mean, multiplier]))
    close(pid.integral, 0.09)


def test_under_a_limit_of_zero_the_multiplier_stops_rising_once_costs_stop():
    agent, pid, found = AGENT.replace(cost_limit=0.0, pid_kp=1.0, pid_ki=0.1, pid_kd=0.0), PID.init(), []
    for total, ends in [(1.0, True), (0.0, True), (0.0, False), (0.0, True), (0.01, True)]:
        flag, zero = jnp.full((1, 1), ends), jnp.zeros((1, 1))
        steps = jaxrl.Rollout(obs=zero, actions=zero, rewards=zero, terminated=flag, truncated=flag, next_obs=zero)
        pid, _ = agent.update_multiplier(pid, zero + total, steps)
        found.append(pid.multiplier)
    close(np.array(found), [1.1, 0.1, 0.1, 0.1, 1.2])


def test_with_memory_each_critic_follows_its_own_hidden_state():
    agent = AGENT.replace(memory="gru", memory_size=2, rollout_length=8, sequence_length=4, gae_lambda=0.0)
    env = from_jax(Boost(), num_envs=2)

    @jax.jit
    def targets(other_key):
        learner = agent.init_learner(KEY, env.spec)
        other = agent.init_learner(other_key, env.spec).networks.params["critic"]
        learner = learner.replace(networks=learner.networks.replace(params=learner.networks.params | {"critic": other}))
        policy = agent.policy(learner, explore=True)
        start = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, 2))
        rollout = collect(KEY, env, policy, collect(KEY, env, policy, start, 3)[0], 8)[1]
        batch = agent.make_batch(learner, rollout.replace(info={"usage.fuel": rollout.rewards}))
        return batch.targets, batch.cost_targets

    (values, costs), (other_values, other_costs) = map(targets, jax.random.split(KEY))
    assert not np.allclose(values, other_values)
    close(costs, other_costs)


def vector():
    return gymnasium.vector.SyncVectorEnv([Meter] * 2)  # It takes a step of padding after each episode.


@pytest.mark.parametrize("factory", [Meter, vector])
def test_a_python_episodes_cost_is_summed_across_rollouts_without_info_keys(factory, tmp_path):
    env = from_gymnasium(Meter, num_envs=2) if factory is Meter else from_gymnasium(vector())
    agent, options = AGENT.replace(rollout_length=7), {"steps": 70, "log_every": 14, "out": tmp_path}
    jaxrl.train(agent, env, **options, callbacks=[stop_at(28)])  # The episodes under way are lost.
    history = jaxrl.train(agent, env, **options).history
    close(history["episode_cost"], np.full(5, 15.0))
    assert not any(name.startswith("info/") for name in history)


def test_a_run_resumes_bit_for_bit_and_starts_from_ppo(tmp_path):
    agent, env, options = AGENT.replace(cost_limit=0.5), from_jax(Boost(), num_envs=8), {"steps": 1024}
    jaxrl.train(agent, env, **options, out=tmp_path, callbacks=[stop_at(512)])
    whole = jaxrl.train(agent, env, **options)
    assert_identical(jaxrl.train(agent, env, **options, out=tmp_path).state, whole.state)
    assert_identical(jaxrl.load_policy(tmp_path), whole.policy)
    plain = jaxrl.PPO(**SMALL).policy(jaxrl.PPO(**SMALL).init_learner(KEY, env.spec), explore=False)
    assert_identical(
        jaxrl.train(agent.replace(learning_rate=0.0), env, **options, init=plain).policy.params, plain.params
    )


def test_a_missing_cost_is_named():
    with pytest.raises(ValueError, match=r"PPOLagrangian needs info\['cost'\].*usage\.fuel"):
        jaxrl.train(jaxrl.PPOLagrangian(**SMALL), from_jax(Boost(), num_envs=2), steps=64)
    with pytest.raises(ValueError, match=r"PPOLagrangian needs info\['cost'\].*no info"):
        jaxrl.train(jaxrl.PPOLagrangian(**SMALL), jaxrl.make("CartPole-v1", num_envs=2), steps=64)
    with pytest.raises(jaxrl.TrainingError, match=r"info\['usage.fuel'\] is missing or not finite at step 6"):
        jaxrl.train(AGENT.replace(rollout_length=7), from_gymnasium(lambda: Meter(silent_at=3), num_envs=2), steps=14)
    with pytest.raises(jaxrl.TrainingError, match=r"info\['usage.fuel'\] is missing or not finite"):
        jaxrl.train(AGENT, from_jax(Boost(fuel=np.inf), num_envs=8), steps=256)


def test_repeated_actions_are_refused_since_their_costs_would_be_lost():
    env = wrappers.frame_stack(wrappers.action_repeat(from_jax(Boost()), 2), 2)
    with pytest.raises(ValueError, match=r"usage\.fuel.*action_repeat"):
        jaxrl.train(AGENT, env, steps=64)

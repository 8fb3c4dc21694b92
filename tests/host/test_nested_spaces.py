"""Dict actions keep their order, teams may be Tuples, and an observation may have many keys."""

import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import jaxrl
from jaxrl.envs import Step, from_gymnasium, from_jax
from jaxrl.envs.host.env import opened
from jaxrl.networks.encoders import Encoder
from tests.helpers import KEY, close

UNIT = Box(0, 1, (1,))
CONTROLS = Dict([("throttle", UNIT), ("brake", Tuple([Dict([("rear", UNIT), ("front", UNIT)])]))])
ACTION = {"brake": ({"front": np.float32([[0.25]]), "rear": np.float32([[0.5]])},), "throttle": np.float32([[1]])}


def by_position(action):
    throttle, (brakes,) = action.values()
    return [throttle, *brakes.values()]


class Car(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (3,)), CONTROLS

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.concatenate(by_position(action)), 0.0, False, False, {}


class JaxCar(jaxrl.Record):
    observation_space, action_space = Car.observation_space, CONTROLS

    def reset(self, key):
        return 0, jnp.zeros(3)

    def step(self, key, state, action):
        return state, Step(obs=jnp.concatenate(by_position(action)), reward=0.0)


class BatchOfCars(VectorWrapper):
    def step(self, actions):
        return np.hstack(by_position(actions)), *self.env.step(actions)[1:]


@pytest.mark.parametrize("source", [Car, lambda: BatchOfCars(SyncVectorEnv([Car]))], ids=["instance", "vector"])
def test_a_python_environment_gets_its_actions_in_its_own_order(source):
    with opened(from_gymnasium(source), size=1, seed=0) as episodes:
        episodes.reset([0])
        assert episodes.step(ACTION).next_obs[0].tolist() == [[1, 0.5, 0.25]]


def test_so_does_a_jax_one_and_so_a_policy_gives_them():
    env, agent = from_jax(JaxCar()), jaxrl.PPO(hidden=())
    assert jax.jit(lambda: env.step(KEY, env.reset(KEY), ACTION)[1].obs)().tolist() == [[1, 0.5, 0.25]]
    action = agent.policy(jax.jit(agent.init_learner)(KEY, env.spec), explore=False)(np.zeros(3))
    assert [*action, *action["brake"][0]] == ["throttle", "brake", "rear", "front"]


class Pair(gymnasium.Env):
    """The first member is paid for its second action. The other is paid for its first, and may not take its third."""

    observation_space = Tuple([UNIT, Dict(seen=UNIT, action_mask=MultiBinary(3))])
    action_space = Tuple([Discrete(2), Discrete(3)])
    obs, terminated = ([1.0], {"seen": [1.0], "action_mask": [1, 1, 0]}), (True, True)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, actions):
        assert type(actions) is tuple
        assert actions[1] != 2
        return self.obs, [float(actions[0]), 2.0 * (actions[1] == 0)], self.terminated, False, {}


@pytest.mark.parametrize(
    "agent",
    [
        jaxrl.MAPPO(hidden=(), rollout_length=16, epochs=1, minibatches=1, learning_rate=0.1),
        jaxrl.MADDPG(hidden=(), rollout_length=16, warmup_steps=0, batch_size=16, updates=4, learning_rate=0.1),
    ],
    ids=["MAPPO", "MADDPG"],
)
def test_each_member_of_a_tuple_learns_from_its_own_reward(agent, tmp_path):
    result = jaxrl.train(agent, from_gymnasium(Pair), steps=640, out=tmp_path)
    policy = jaxrl.load_policy(tmp_path)
    assert (policy(Pair.obs), policy.members[0]([1.0])) == ((1, 0), 1)
    ones = np.ones((1, 1), np.float32)
    values = agent.value(result.state.learner, (ones, {"seen": ones, "action_mask": np.int8([[1, 1, 0]])}))
    close([values[0][0], values[1][0]], [1, 2], 0.2)


def test_flags_that_differ_between_members_are_refused():
    env = Pair()
    env.terminated = [True, False]
    with pytest.raises(ValueError, match="ends for all members at once"):
        jaxrl.data.record(lambda obs: (0, 0), from_gymnasium(env), episodes=1)


def test_a_jax_team_of_tuples_may_give_an_array_of_rewards():
    class JaxPair(jaxrl.Record):
        observation_space = action_space = Tuple([Discrete(2)] * 2)

        def reset(self, key):
            return 0, (0, 0)

        def step(self, key, state, actions):
            return state, Step(obs=actions, reward=jnp.array([1.0, 2.0]))

    env = from_jax(JaxPair())
    step = jax.jit(lambda: env.step(KEY, env.reset(KEY), (np.zeros(1, int),) * 2)[1])()
    assert jax.tree.map(float, jax.tree.map(jnp.sum, (step.reward, step.score))) == ({0: 1, 1: 2}, 3)


def test_many_keys_are_encoded_in_order_and_no_fused_loop_reads_them_all():
    obs = {f"sensor_{index:03}": np.float32([[index]]) for index in range(200)}
    encoder = Encoder(spec=jaxrl.Spec(observation_space=Dict(dict.fromkeys(obs, UNIT)), action_space=Discrete(2)))
    compiled = jax.jit(lambda obs: encoder.apply({}, obs) + 1).lower(obs).compile()
    assert compiled(obs).tolist() == [list(range(1, 201))]
    operands = [found.count("%") for found in re.findall(r" (?:fusion|concatenate)\((.*?)\)", compiled.as_text())]
    assert 0 < max(operands) < 40

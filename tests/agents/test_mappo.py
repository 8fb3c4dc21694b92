"""MAPPO and IPPO, on tasks whose answers follow from arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxrl
from jaxrl.envs import Step
from tests.helpers import close

SETTINGS = {"hidden": (16,), "gamma": 0.5, "rollout_length": 16, "epochs": 4, "minibatches": 2}
SETTINGS |= {"learning_rate": jaxrl.schedules.Linear(start=1e-2, end=0.0)}
SIGN = Box(-1.0, 1.0, (1,))


class Signs(jaxrl.Record):
    """Each member sees a sign of its own, and earns the other's. "a" earns 1 more for action 0, and "b" for 1."""

    observation_space, action_space = Dict(a=SIGN, b=SIGN), Dict(a=Discrete(2), b=Discrete(2))

    def reset(self, key):
        obs = dict(zip("ab", jax.random.rademacher(key, (2, 1), float), strict=True))
        return obs, obs

    def step(self, key, obs, action):
        reward = {"a": obs["b"][0] + 1 - action["a"], "b": obs["a"][0] + action["b"]}
        return obs, Step(obs=obs, reward=reward, terminated=True)


class Leaving(jaxrl.Record):
    """Member "a" earns 1 and leaves with this status, and the episode goes on for another step.

    Nothing else that is observed changes, so a truncated "a" would have gone on as it began.
    """

    status: int

    observation_space = Dict(a=Dict(member_status=Discrete(3)), b=SIGN)
    action_space = Signs.action_space

    def reset(self, key):
        return 0, {"a": {"member_status": jnp.int32(0)}, "b": jnp.zeros(1)}

    def step(self, key, time, action):
        obs = {"a": {"member_status": jnp.int32(self.status)}, "b": jnp.zeros(1)}
        return time + 1, Step(obs=obs, reward={"a": jnp.where(time == 0, 1.0, 50.0), "b": 1.0}, terminated=time == 1)


def trained(agent, task):
    return jaxrl.train(agent, jaxrl.envs.from_jax(task, num_envs=16), steps=16_384)


@pytest.mark.parametrize(
    ("agent", "groups", "values"),
    [(jaxrl.MAPPO(**SETTINGS), 1, [2, 0]), (jaxrl.IPPO(**SETTINGS, share_weights=False), 2, [1, 1])],
    ids=["mappo", "ippo"],
)
def test_members_learn_their_own_parts_and_only_a_central_critic_sees_the_other(agent, groups, values):
    result, obs = trained(agent, Signs()), {"a": np.ones((2, 1)), "b": np.array([[1.0], [-1.0]])}
    assert len(result.state.learner.groups) == groups
    assert {name: x.tolist() for name, x in result.policy(obs).items()} == {"a": [0, 0], "b": [1, 1]}
    assert result.policy.members["b"](np.ones(1)) == 1
    close(agent.value(result.state.learner, obs)["a"], values, 0.1)


@pytest.mark.parametrize(("status", "value"), [(1, 1.0), (2, 2.0)], ids=["terminated", "truncated"])
def test_a_member_that_has_left_learns_nothing_more_and_bootstraps_only_at_a_time_limit(status, value):
    result = trained(jaxrl.MAPPO(**SETTINGS), Leaving(status=status))
    found = result.agent.value(result.state.learner, Leaving(status=status).reset(None)[1])
    close(found["a"], value, 0.05)


def test_maddpg_refuses_members_that_leave():
    with pytest.raises(ValueError, match="use MAPPO or IPPO"):
        trained(jaxrl.MADDPG(), Leaving(status=1))

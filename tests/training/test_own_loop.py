"""Collecting and evaluating under `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.envs import Collector, Step
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import KEY


class Count(jaxrl.Record):
    """Three steps, of which each pays `pay` and the action. It succeeds if the last action is 1."""

    pay: float = 1.0
    observation_space, action_space = Box(0, 3, ()), Discrete(2)

    def reset(self, key):
        return 0.0, 0.0

    def step(self, key, state, action):
        info = {"is_success": action == 1, "cost": state}
        return state + 1, Step(obs=state + 1, reward=self.pay + action, terminated=state == 2, info=info)


ENV = jaxrl.envs.from_jax(Count(), num_envs=2)
POLICY = RandomPolicy(spec=ENV.spec)


def test_a_collector_goes_on_with_its_episodes():
    collector, first, none = Collector.init(KEY, ENV, POLICY).collect(KEY, ENV, POLICY, length=2)
    _, second, both = collector.collect(jax.random.key(1), ENV, POLICY, length=2)
    assert (first.obs[:, 0].tolist(), second.obs[:, 0].tolist()) == ([0, 1], [2, 0])
    assert second.next_obs[:, 0].tolist() == [3, 1]
    assert np.isnan(none["episode_return"])
    assert (both["episodes"], both["episode_length"]) == (2, 3)
    assert both["episode_return"] == 3 + (first.actions.sum() + second.actions[0].sum()) / 2
    with pytest.raises(ValueError, match="has 2 instances, but env has 3"):
        collector.collect(KEY, ENV.resized(3), POLICY, length=2)


def test_a_traced_evaluation_plays_the_same_episodes_and_marks_bad_values():
    def score(pay, seed):
        return jaxrl.evaluate(POLICY, ENV.replace(task=Count(pay=pay)), episodes=131, seed=seed, info_keys=["cost"])

    traced, eager = jax.jit(jax.vmap(score))(jnp.array([1.0, jnp.inf]), jnp.array([7, 7])), score(1.0, 7)
    assert traced.returns[0].tolist() == eager.returns.tolist()
    assert set(eager.returns) == {3, 4, 5, 6}
    assert (traced.info["cost"][0] == 2).all()
    assert not traced.capped[0].any()
    assert traced.success_rate[0] == pytest.approx(eager.success_rate)
    assert traced.mean_return[0] == pytest.approx(eager.mean_return)
    assert np.isnan(traced.returns[1]).all()


def test_what_cannot_be_traced_is_refused():
    python = jaxrl.make("CartPole-v1", backend="gymnasium")
    with pytest.raises(TypeError, match="needs a JAX environment"):
        jax.jit(lambda: jaxrl.evaluate(RandomPolicy(spec=python.spec), python))()
    with pytest.raises(TypeError, match="no plain function"):
        jax.jit(lambda: jaxrl.evaluate(lambda obs: 0, ENV))()
    with pytest.raises(TypeError, match="cannot run inside a compiled loop"):
        Collector.init(KEY, python, POLICY)

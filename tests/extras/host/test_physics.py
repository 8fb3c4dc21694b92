"""Gymnasium's MuJoCo and Box2D tasks."""

import gymnasium
import pytest

import jaxrl
from jaxrl.interfaces.random_policy import RandomPolicy
from tests import contract


class Plain(contract.Plain):
    def step(self, stored):
        return self.env.step(stored.actions[()])[:4]


@pytest.mark.parametrize(("name", "processes"), [("Hopper-v5", 0), ("HalfCheetah-v5", 2), ("LunarLander-v3", 0)])
def test_the_contract(name, processes):
    env = jaxrl.make(name, num_envs=2, max_episode_steps=20, processes=processes)
    contract.check(env, lambda lane, seeds: Plain(gymnasium.make(name, max_episode_steps=20), seeds[lane]), steps=60)


def test_ppo_improves_on_half_cheetah():
    config = jaxrl.presets.load("ppo", "HalfCheetah-v5", overrides={"steps": 150_000})
    result = jaxrl.train(config.agent, config.env, **config.options)
    random, trained = (
        jaxrl.evaluate(p, config.env, episodes=8) for p in (RandomPolicy(spec=config.env.spec), result.policy)
    )
    print(random, trained)
    assert random.mean_return < 0
    assert trained.mean_return > 500  # Standing still earns 0.

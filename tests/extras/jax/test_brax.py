"""The real Brax and MuJoCo Playground."""

import brax.envs
import jax
import mujoco_playground
import pytest

import jaxrl
from jaxrl.core.random_policy import RandomPolicy
from tests import contract


def check(env, raw, **options):
    raw_reset, raw_step = jax.jit(raw.reset), jax.jit(raw.step)

    def reset(key):
        state = raw_reset(key)
        return state, state.obs

    def step(key, state, action):
        state = raw_step(state, action)
        return state, state.obs, state.reward, state.done

    return contract.check_jax(env, reset, step, tolerance=1e-3, **options)


def test_the_contract_for_brax():
    env = jaxrl.make("inverted_pendulum", backend="brax", num_envs=2, max_episode_steps=7)
    lanes = check(env, brax.envs.get_environment("inverted_pendulum"), limit=7, steps=40)
    assert not all(step.discounts for lane in lanes for step in lane)


def test_the_contract_for_playground():
    env = jaxrl.make("CartpoleBalance", backend="playground", num_envs=2, max_episode_steps=7)
    check(env, mujoco_playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"}), limit=7)


def test_playgrounds_time_limit_and_action_repeat_are_kept():
    assert jaxrl.make("CartpoleBalance", backend="playground", action_repeat=4).max_episode_steps == 250


def test_an_environment_with_braxs_own_reset_is_refused():
    with pytest.raises(ValueError, match="wrapped in AutoResetWrapper"):
        jaxrl.envs.from_brax(brax.envs.create("inverted_pendulum"))


def test_ppo_improves_on_brax():
    env = jaxrl.make("inverted_pendulum", backend="brax", num_envs=32, max_episode_steps=200)
    policy = jaxrl.train(jaxrl.PPO(rollout_length=64, normalize_observations=True), env, steps=80_000).policy
    random, trained = (
        jaxrl.evaluate(each, env, episodes=32).mean_return for each in (RandomPolicy(spec=env.spec), policy)
    )
    print(random, trained)
    assert random < 20
    assert trained > 150

"""The real Craftax."""

import jax
import pytest
from craftax.craftax_env import make_craftax_env_from_name

import jaxrl
from tests import contract
from tests.helpers import KEY

CLASSIC = "Craftax-Classic-Symbolic-v1"


def test_the_contract_on_the_form_that_resets_itself():
    raw = make_craftax_env_from_name(CLASSIC, auto_reset=False)
    params = raw.default_params.replace(day_length=100)

    def step(key, state, action):
        obs, state, reward, done, _ = raw.step(key, state, action, params)  # Its own limit is far off.
        return state, obs, reward, done

    resetting = make_craftax_env_from_name(CLASSIC, auto_reset=True)
    env = jaxrl.envs.from_gymnax(resetting, params.replace(max_timesteps=130), num_envs=2)
    lanes = contract.check_jax(
        env, lambda key: raw.reset(key, params)[::-1], step, limit=130, steps=500, tolerance=1e-5
    )
    assert contract.endings(lanes, 130) == {"terminated", "truncated"}


def test_the_preset_trains():
    """Not from the command line, whose evaluation would compile the game once more."""
    config = jaxrl.presets.load("ppo", CLASSIC, overrides={"num_envs": 2, "rollout_length": 16, "max_episode_steps": 8})
    history = jaxrl.train(config.agent, config.env, steps=32).history
    assert (history["episodes"], history["episode_length"]) == ([4], [8])


def test_the_full_game_gives_steps_that_fit_its_spaces():
    env = jaxrl.make("Craftax-Symbolic-v1", backend="craftax")
    step = jax.eval_shape(lambda env: env.step(KEY, env.reset(KEY), jax.numpy.array([42]))[1], env)
    assert (step.obs.shape, env.max_episode_steps) == ((1, 8268), 100_000)


def test_settings_reach_both_kinds_of_parameters():
    env = jaxrl.make(CLASSIC, backend="craftax", map_size=[32, 32], spawn_cow_chance=1)
    assert (env.task.env.static_env_params.map_size, env.task.params.spawn_cow_chance) == ((32, 32), 1.0)
    with pytest.raises(ValueError, match="did you mean 'day_length'"):
        jaxrl.make(CLASSIC, backend="craftax", daylength=1)

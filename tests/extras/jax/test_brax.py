"""The real Brax and MuJoCo Playground."""

import brax.envs
import jax
import jax.numpy as jnp
import mujoco_playground
import numpy as np
import pytest

import jaxrl
from jaxrl.interfaces.random_policy import RandomPolicy
from jaxrl.presets.config import chosen_settings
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


def heavier(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=4))(rng)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


def test_playgrounds_warp_back_end_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match=r"Warp.*'impl': 'jax'"):
        jaxrl.make("CartpoleBalance", backend="playground", impl="warp")
    # The pinned MJX cannot load a model for Warp, so a real model only says that it is one.
    raw = mujoco_playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    monkeypatch.setattr(type(raw.mjx_model), "impl", type(raw.mjx_model.impl).WARP)
    with pytest.raises(ValueError, match="Warp"):
        jaxrl.envs.from_brax(raw)


def test_each_episode_has_the_physics_that_playgrounds_own_wrapper_gives_its_model():
    raw = mujoco_playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env, push = jaxrl.envs.from_brax(raw, num_envs=3, randomizer=heavier), jnp.ones((3, 1))
    start = jax.jit(env.reset)(jax.random.key(0))
    (masses,), state = start.state[0].values(), start.state[1]
    assert len(set(masses[:, 1].tolist())) == 3

    def same_models(model):
        return model.tree_replace({"body_mass": masses}), heavier(model, jnp.zeros((1, 2), jnp.uint32))[1]

    theirs = mujoco_playground.wrapper.BraxDomainRandomizationVmapWrapper(raw, same_models)
    obs = jax.jit(env.step)(jax.random.key(1), start, push)[1].obs
    np.testing.assert_allclose(obs, jax.jit(theirs.step)(state, push).obs, atol=1e-5)
    assert np.abs(obs - jax.jit(jax.vmap(raw.step))(state, push).obs).max() > 1e-2


def test_domain_randomization_is_refused_where_there_is_none():
    with pytest.raises(ValueError, match="CartpoleBalance has no domain randomisation"):
        jaxrl.make("CartpoleBalance", backend="playground", domain_randomization=True)
    with pytest.raises(ValueError, match="needs an environment of MuJoCo Playground"):
        jaxrl.envs.from_brax(brax.envs.get_environment("inverted_pendulum"), randomizer=heavier)


def test_the_go1_preset_withholds_what_playground_gives_only_its_critic():
    from mujoco_playground.config import locomotion_params

    task = "Go1JoystickFlatTerrain"
    theirs = locomotion_params.brax_ppo_config(task).network_factory
    assert chosen_settings("ppo", task)["critic_only"] == (theirs.value_obs_key,) != (theirs.policy_obs_key,)
    assert mujoco_playground.registry.get_domain_randomizer(task)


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


@pytest.mark.parametrize(
    ("name", "backend", "key"), [("hopper", "brax", "reward_ctrl"), ("CartpoleBalance", "playground", "reward/upright")]
)
def test_each_step_has_the_tasks_metrics_as_info(name, backend, key, tmp_path):
    env = jaxrl.make(name, backend=backend, max_episode_steps=2)
    episodes = jaxrl.data.record(lambda obs: np.full(env.action_space.shape, 0.5), env, episodes=1, info_keys=[key])
    jaxrl.data.save(tmp_path / "a.npz", episodes)
    (episode,) = jaxrl.data.load(tmp_path / "a.npz")
    # Hopper pays 0.001 for each squared action, and the pole begins upright.
    np.testing.assert_allclose(
        episode.info[key.replace("/", ".")], [-0.00075 if backend == "brax" else 1] * 2, rtol=0.01
    )
    assert "rng" not in episode.info

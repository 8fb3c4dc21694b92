"""Standardising integer boxes, and a run that was saved before that. Never write raw_counts/ again.

It is `AGENT` after 64 steps on `ENV`. The numbers are what the release that wrote it computed.
"""

import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import jaxrl
from tests.helpers import KEY, close


class Shelf(jaxrl.Record):
    """Pays for an order that is positive with 4,990 items in stock, and negative with 5,010."""

    observation_space, action_space = Box(0, 9999, (1,), np.int32), Box(-1, 1, (1,))

    def reset(self, key):
        stock = 5000 + 10 * jax.random.rademacher(key, (1,), jnp.int32)
        return stock, stock

    def step(self, key, stock, action):
        return stock, jaxrl.envs.Step(obs=stock, reward=action * (5000 - stock) / 10, terminated=True)


FOLDER = Path(__file__).with_name("raw_counts")
AGENT = jaxrl.PPO(hidden=(4,), rollout_length=8, epochs=1, minibatches=1, learning_rate=0.02, normalize_rewards=False)
AGENT = AGENT.replace(critic_rate_factor=1.0, gae_lambda=0.95, entropy_coef=0.0, scale_free=False)
ENV = jaxrl.envs.from_jax(Shelf(), num_envs=8)
OBS = np.array([[4990], [5010]], np.int32)
AFTER_64, AFTER_128 = [[-0.10243]] * 2, [[-0.08464]] * 2

pytestmark = pytest.mark.xdist_group("raw counts")


def test_an_older_run_acts_and_goes_on_as_it_did_and_cannot_tell_the_counts_apart(tmp_path):
    close(jaxrl.load_policy(FOLDER)(OBS), AFTER_64, 1e-4)
    close(jaxrl.load(FOLDER, env=ENV).policy(OBS), AFTER_64, 1e-4)
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    with pytest.raises(
        ValueError, match=r"give the agent normalize_integers=False \(as flags: --no-normalize-integers"
    ):
        jaxrl.train(AGENT, ENV, steps=128, out=folder)
    agent = AGENT.replace(normalize_integers=False)
    with pytest.warns(UserWarning, match="extending"):
        jaxrl.train(agent, ENV, steps=128, out=folder)
    close(jaxrl.load_policy(folder)(OBS), AFTER_128, 1e-3)
    with pytest.warns(UserWarning, match="extending"):
        assert np.ptp(jaxrl.train(agent, ENV, steps=4096, out=folder).policy(OBS)) < 0.1


def test_a_new_run_learns_from_the_counts_and_is_loaded_that_way(tmp_path):
    policy = jaxrl.train(AGENT, ENV, steps=4096, out=tmp_path).policy
    assert policy(OBS)[0, 0] > 0.9 > -0.9 > policy(OBS)[1, 0]
    close(jaxrl.load_policy(tmp_path)(OBS), policy(OBS))


def test_bytes_masks_and_the_inputs_of_the_users_network_stay_integers():
    parts = {"stock": Shelf.observation_space, "pixels": Box(0, 255, (2,), np.uint8)}
    space = Dict(parts | {"action_mask": Box(0, 1, (2,), np.int8)})
    spec = jaxrl.Spec(observation_space=space, action_space=jaxrl.make("CartPole-v1").action_space)
    means = AGENT.make_normalizers(spec).obs_stats.mean
    assert [name for name, mean in means.items() if mean is not None] == ["stock"]
    embedding = AGENT.replace(network=nn.Sequential([nn.Embed(10_000, 2), lambda x: x[:, 0]]))
    assert jax.eval_shape(
        lambda: embedding.policy(embedding.init_learner(KEY, ENV.spec), explore=False)(OBS)
    ).shape == (2, 1)

"""Saving and loading reward models."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import rewards
from jaxrl.data import DataError, Steps
from tests.data.cases import FLAT, NESTED, drawn

pytestmark = pytest.mark.xdist_group("reward-files")
KEPT = Path(__file__).with_name("format-1.npz")


class Features(nn.Module):
    size: int

    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(self.size)(inputs["obs"])


def test_a_model_gives_the_same_rewards_after_loading_and_is_not_overwritten_unasked(tmp_path):
    fresh = rewards.RewardModel.init(NESTED, inputs=["next_obs", "actions"], hidden=(3,), activation="relu")
    model = jax.tree.map(lambda leaf: np.asarray(leaf) + np.float32(0.25), fresh)  # The statistics too.
    rewards.save(path := tmp_path / "reward.npz", model)
    loaded, steps = rewards.load(path), drawn(NESTED).flatten().replace(info=None)
    reward = jax.jit(lambda model: model(steps))
    np.testing.assert_array_equal(reward(loaded), reward(model))
    assert loaded.spec == NESTED
    with pytest.raises(ValueError, match="overwrite=True"):
        rewards.save(path, fresh)
    rewards.save(path, fresh, overwrite=True)
    np.testing.assert_array_equal(reward(rewards.load(path)), reward(fresh))


def test_code_is_given_again_and_must_fit(tmp_path):
    own = {"network": Features(2), "activation": jnp.sin}
    rewards.save(path := tmp_path / "reward.npz", model := rewards.RewardModel.init(FLAT.resized(4), **own))
    jax.tree.map(np.testing.assert_array_equal, rewards.load(path, **own), model)
    for wrong, message in (
        ({"network": None}, "a Features; pass it as network="),
        ({"activation": None}, "pass it as activation="),
        ({"network": Features(5)}, r"it has \(2, 1\) for params/head/.*needs \(5, 1\)"),
    ):
        with pytest.raises(DataError, match=message):
            rewards.load(path, **own | wrong)


def test_the_first_format_loads():
    """Every number in it is 4, and the network is one ReLU unit: 4 + 2 * (4 * relu(4 * (obs - 4) / 2 + 4) + 4)."""
    model = rewards.load(KEPT)
    assert model.spec == jaxrl.Spec(observation_space=Box(-9.0, 9.0, (1,)), action_space=Discrete(2))
    steps = Steps(obs=[[0.0], [5.0]], actions=[0, 0], next_obs=[[0.0], [0.0]])
    np.testing.assert_allclose(model(steps), [12, 60], rtol=1e-6)


def test_a_file_that_is_no_model_of_ours_is_named(tmp_path):
    path, kept = tmp_path / "reward.npz", dict(np.load(KEPT))
    newer = json.dumps(json.loads(str(kept["jaxrl_reward"])) | {"format": 2})
    for arrays, message in (
        ({"obs": [1]}, "not a reward model"),
        (kept | {"jaxrl_reward": newer}, "upgrade jaxrl"),
        (kept | {"stats/count": np.array({})}, "Object arrays cannot be loaded"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(DataError, match=rf"reward\.npz: .*{message}"):
            rewards.load(path)
    path.write_bytes(KEPT.read_bytes()[:-99])
    with pytest.raises(DataError, match=r"reward\.npz"):
        rewards.load(path)

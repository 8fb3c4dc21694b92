"""A run that was saved while `networks.CNN` was given raw bytes. Never write raw_pixels/ again.

It is `AGENT` after 8 steps on `ENV`. The numbers are what the release that wrote it computed.
"""

import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from tests.helpers import RAW, close
from tests.modes.cases import BOX, still

FOLDER = Path(__file__).with_name("raw_pixels")
NETWORK = nn.Sequential([jaxrl.networks.CNN(layers=((6, 3, 1),), features=8), nn.tanh])
AGENT = jaxrl.PPO(network=NETWORK, shared_network=True, rollout_length=4, epochs=1, minibatches=1, learning_rate=0.02)
AGENT = AGENT.replace(critic_rate_factor=1.0, gae_lambda=0.95, entropy_coef=0.0, scale_free=False, **RAW)
ENV = still(Box(0, 255, (4, 4, 1), np.uint8), BOX)
OBS = np.arange(16, dtype=np.uint8).reshape(4, 4, 1)
AFTER_8, AFTER_16 = [0.36124, 0.65905], [0.37831, 0.6222]

pytestmark = pytest.mark.xdist_group("raw pixels")


def test_it_acts_as_it_did():
    close(jaxrl.load_policy(FOLDER, network=NETWORK)(OBS), AFTER_8, 1e-4)
    close(jaxrl.load(FOLDER, agent=AGENT.replace(scale_bytes=False), env=ENV).policy(OBS), AFTER_8, 1e-4)


def test_it_goes_on_as_it_would_have_and_is_saved_that_way(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    with pytest.raises(ValueError, match="give the agent scale_bytes=False"):
        jaxrl.train(AGENT, ENV, steps=16, out=folder)
    with pytest.warns(UserWarning, match="extending"):
        close(jaxrl.train(AGENT.replace(scale_bytes=False), ENV, steps=16, out=folder).policy(OBS), AFTER_16, 1e-3)
    close(jaxrl.load_policy(folder, network=NETWORK)(OBS), AFTER_16, 1e-3)


def test_a_run_that_starts_from_it_keeps_its_inputs():
    result = jaxrl.train(AGENT.replace(learning_rate=0.0), ENV, steps=8, init=FOLDER)
    assert result.init_report.adopted == {"scale_bytes": False}
    close(result.policy(OBS), AFTER_8, 1e-4)


def test_a_new_run_is_loaded_with_its_pixels_scaled(tmp_path):
    action = jaxrl.train(AGENT, ENV, steps=8, out=tmp_path).policy(OBS)
    assert not np.allclose(action, AFTER_8, atol=0.01)
    close(jaxrl.load_policy(tmp_path, network=NETWORK)(OBS), action)

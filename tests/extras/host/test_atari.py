"""Atari, through the real ale-py."""

import ale_py
import gymnasium
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.interfaces.random_policy import RandomPolicy
from tests import contract

gymnasium.register_envs(ale_py)


def test_making_a_game_leaves_the_metadata_of_other_vector_environments_alone(monkeypatch):
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", shared := {})
    jaxrl.data.record(None, jaxrl.make("ALE/Pong-v5"), episodes=1, max_steps=2)
    assert gymnasium.vector.VectorEnv.metadata is shared
    assert shared == {}


class PlainGame:
    """One game with ALE's defaults, which reset on the next step and ignore lives. Lives are counted here."""

    def __init__(self, name, seed, games, **settings):
        self.env = gymnasium.make_vec(name, 1, reward_clipping=False, **settings)
        self.obs, self.info = self.env.reset(seed=seed)
        self.games, self.rewards, self.is_over = games, [], False

    def reset(self, stored):
        if self.is_over:
            self.obs, *_, self.info = self.env.step(np.zeros(1, int))
        return self.obs[0]

    def step(self, stored):
        lives = self.info["lives"][0]
        self.obs, (reward,), (terminated,), (truncated,), self.info = self.env.step(np.array([stored.actions]))
        self.rewards.append(reward)
        if is_over := terminated or truncated:
            self.games.append((sum(self.rewards), len(self.rewards)))
            self.rewards = []
        self.is_over = is_over
        return self.obs[0], np.sign(reward), terminated or self.info["lives"][0] < lives, truncated


@pytest.mark.parametrize(("game", "limit", "steps"), [("Breakout", 27_000, 400), ("SpaceInvaders", 150, 320)])
def test_lives_and_clipped_rewards_are_stored_while_whole_games_are_reported(game, limit, steps):
    name, games = f"ALE/{game}-v5", []
    env = jaxrl.make(name, num_envs=2, max_episode_steps=limit)

    def raw(lane, seeds):
        return PlainGame(name, seeds[lane], games, max_num_frames_per_episode=4 * limit)

    lanes = contract.check(env, raw, steps=steps, tolerance=0, reports=False)
    stored = [step for lane in lanes for step in lane]
    _, history = contract.record(env, steps)
    assert history["episodes"] == len(games) >= 2
    np.testing.assert_allclose(
        [history["episode_return"][0], history["episode_length"][0]], np.mean(games, 0), rtol=1e-6
    )
    if game == "Breakout":
        assert sum(step.discounts == 0 for step in stored) >= 5 * len(games)
    else:
        assert sum(score for score, _ in games) > 4 * sum(step.rewards for step in stored) > 0


def test_evaluation_plays_whole_games():
    env = jaxrl.make("ALE/Breakout-v5", num_envs=2)
    # Losing five balls takes at least 120 steps, and losing one may take 20.
    assert jaxrl.evaluate(RandomPolicy(spec=env.spec), env, episodes=5).lengths.min() > 115


@pytest.mark.parametrize("flags", ["dqn ALE/Pong-v5 --warmup-steps 1900 --buffer-size 5000", "ppo ALE/Pong-v5"])
def test_the_presets_run_on_pong(capsys, flags):
    assert main(f"train {flags} --steps 2048 --eval-episodes 1".split()) == 0
    assert -21 <= float(capsys.readouterr().out.split("mean return ")[1].split()[0]) < -10


def test_a_misspelt_game_gets_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'ALE/Pong-v5'"):
        jaxrl.make("ALE/Pongg-v5")


def test_other_ways_to_a_game_get_stacked_frames_too():
    with pytest.warns(UserWarning, match="clips the scores"):
        own = jaxrl.envs.from_gymnasium(gymnasium.make_vec("ALE/Pong-v5", 1))
    for env in (own, jaxrl.make("ale_py:ALE/Pong-v5")):
        assert (env.observation_space.shape, env.observation_space.axis) == ((4, 84, 84), 0)

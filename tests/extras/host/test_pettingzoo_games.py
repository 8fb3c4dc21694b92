"""PettingZoo's turn-based environments."""

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Discrete
from mpe2 import simple_speaker_listener_v4
from pettingzoo.classic import connect_four_v3, tictactoe_v3

import jaxrl
from jaxrl.envs import from_pettingzoo
from jaxrl.envs.host.env import opened


class Gifts(pettingzoo.AECEnv):
    """Ann moves twice and leaves, and then Bob moves. Ann's action is Bob's reward. The masks are in the infos."""

    possible_agents = ("ann", "bob")

    def observation_space(self, agent):
        return Discrete(4)

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        return self.time

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = list(self.possible_agents), "ann", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {name: {"action_mask": np.array([0, 1, 1], np.int8)} for name in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.time += 1
        self.rewards["bob"] = action if self.agent_selection == "ann" else -0.5
        if self.time > 1:
            self.terminations[self.agent_selection], self.agent_selection = True, "bob"
            self._deads_step_first()


@pytest.mark.parametrize("processes", [0, 2])
def test_steps_are_those_of_the_game_itself(processes):
    direct, rng = connect_four_v3.env(), np.random.default_rng(0)
    direct.reset()
    with opened(from_pettingzoo(connect_four_v3.env, num_envs=2, processes=processes), size=2, seed=0) as ours:
        ours.reset([0, 0])
        while not any(direct.terminations.values()):
            obs = direct.last()[0] | {"player_to_move": direct.agents.index(direct.agent_selection)}
            np.testing.assert_equal({name: x[1] for name, x in ours.obs.items()}, obs)
            direct.step(action := rng.choice(np.flatnonzero(obs["action_mask"])))
            outcome = ours.step(np.full(2, action))
            assert [outcome.member_rewards[player][1] for player in (0, 1)] == list(direct.rewards.values())
            assert (outcome.terminated[1], outcome.truncated[1]) == (any(direct.terminations.values()), False)
    assert sorted(direct.rewards.values()) == [-1, 1]


def test_turns_need_not_alternate_and_rewards_arrive_on_the_others_turn():
    env = from_pettingzoo(Gifts, num_envs=3)
    match = jaxrl.play_match(lambda obs: 2, lambda obs: obs["action_mask"].argmax(), env, games=4)
    assert match.returns.tolist() == [[0, 3.5], [1.5, 0]] * 2


def test_self_play_learns_tic_tac_toe_and_then_plays_in_the_real_environment():
    env = jaxrl.make("classic/tictactoe-v3", backend="pettingzoo", num_envs=8)
    agent = jaxrl.SelfPlayPPO(hidden=(16,), learning_rate=0.01, rollout_length=64, reference_period=1)
    result = jaxrl.train(agent, env, steps=12_000, eval_every=6000)
    assert np.isfinite(result.history["eval_score_vs_earlier"][-1])
    assert jaxrl.play_match(result.policy, None, env).interval()[0] > 0.62
    (game := tictactoe_v3.env()).reset()
    while not any(game.terminations.values()):
        game.step(result.policy(game.last()[0]))
    assert sum(game.rewards.values()) == 0  # An illegal move would cost 1.


def test_what_is_not_supported_is_refused_by_name():
    with pytest.raises(ValueError, match=r"both seats of simple_speaker_listener_v4, but the observation spaces"):
        from_pettingzoo(simple_speaker_listener_v4.env)
    with pytest.raises(ValueError, match="members_leave is for teams"):
        from_pettingzoo(Gifts, members_leave=True)
    with pytest.raises(TypeError, match="needs a JAX environment; use SelfPlayPPO"):
        jaxrl.train(jaxrl.AlphaZero(), from_pettingzoo(Gifts), steps=1)

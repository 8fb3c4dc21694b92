"""`play_match`, and `evaluate` in a game."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.agents import Decision
from tests.helpers import close

ENV = jaxrl.make("TicTacToe-v0")


def lowest(obs):
    return obs["action_mask"].argmax()


def in_order(*cells):
    """Its n-th move is the n-th cell."""
    return lambda obs: cells[obs["obs"][..., 0].sum()]


class Counter(jaxrl.Record):
    """As `in_order`, from memory."""

    cells: jnp.ndarray

    def init_memory(self, key, num_envs):
        return jnp.full(num_envs, 7)

    def act(self, key, memory, obs, *, first=None, last_reward=None):
        count = jnp.where(first, 0, memory)
        return Decision(action=self.cells[count], memory=count + 1)


def test_random_play_ends_as_often_as_the_game_tree_says():
    match = jaxrl.play_match(None, None, ENV, games=4000)
    assert (match.seats.mean(), match.wins + match.draws + match.losses) == (0.5, 4000)
    first = np.where(match.seats == 0, *match.returns.T)
    close([np.mean(first == x) for x in (1, 0, -1)], np.array([737, 160, 363]) / 1260, 0.02)
    assert abs(match.score - 0.5) < 0.03


@pytest.mark.parametrize("top_row", [in_order(0, 1, 2), Counter(cells=jnp.arange(3))], ids=["function", "memory"])
def test_seats_are_swapped_and_each_side_makes_only_its_own_moves(top_row):
    race = jaxrl.play_match(top_row, in_order(6, 7, 8), ENV, games=5)
    assert race.returns.tolist() == [[1, -1], [-1, 1], [1, -1], [-1, 1], [1, -1]]
    assert jaxrl.play_match(in_order(3, 7, 5), top_row, ENV, games=5).losses == 5


def test_a_random_opening_varies_the_games_and_an_illegal_move_loses():
    assert jaxrl.play_match(lowest, lowest, ENV).returns[::2].std(0).tolist() == [0, 0]
    assert jaxrl.play_match(lowest, lowest, ENV, random_opening=2).returns[::2].std(0).min() > 0.5
    assert jaxrl.play_match(lambda obs: 4, lowest, ENV).losses == 200


def test_evaluation_is_against_random_play():
    match, score = jaxrl.play_match(lowest, None, ENV, seed=3), jaxrl.evaluate(lowest, ENV, episodes=200, seed=3)
    close(score.returns, match.returns[:, 0])
    assert set(score.lengths) == {5, 6, 7, 8, 9}


def test_intervals_are_wilsons():
    returns = np.array([[1, -1]] * 30 + [[2, 2]] * 8 + [[0, 1]] * 2)
    match = jaxrl.training.Match(returns=returns, seats=np.arange(40) % 2)
    for of, count in {"wins": 30, "draws": 8, "losses": 2, "score": 34}.items():
        close(match.interval(of, confidence=0.9), scipy.stats.binomtest(count, 40).proportion_ci(0.9, "wilson"))
    assert repr(match) == "Match(30 wins, 8 draws, 2 losses; score 85.0%, with 95% in 70.9% to 92.9%)"


def test_bad_input_is_refused_and_unfinished_games_are_reported():
    with pytest.raises(ValueError, match="needs a game"):
        jaxrl.play_match(None, None, jaxrl.make("CartPole-v1"))
    with pytest.raises(TypeError, match="policy must have"):
        jaxrl.play_match(None, "random", ENV)
    with pytest.raises(ValueError, match="games must be"):
        jaxrl.play_match(None, None, ENV, games=0)
    with pytest.warns(UserWarning, match="5 of 5 games were stopped"):
        assert jaxrl.play_match(None, None, ENV, games=5, max_steps=4).draws == 5

"""The real Pgx. These tests also run on the newest JAX, where it is the way to a compiled MinAtar."""

import jax
import numpy as np
import pgx
import pytest

import jaxrl
from benchmarks import games
from jaxrl.cli import main
from tests import contract
from tests.helpers import KEY


@pytest.mark.parametrize(("name", "limit"), [("2048", 110), ("minatar-breakout", 12)])
def test_the_contract(name, limit):
    raw = pgx.make(name)
    raw_init, raw_step = jax.jit(raw.init), jax.jit(raw.step)

    def observed(state):
        return (
            {"obs": state.observation, "action_mask": state.legal_action_mask} if name == "2048" else state.observation
        )

    def reset(key):
        return (state := raw_init(key)), observed(state)

    def step(key, state, action):
        assert state.legal_action_mask[action]
        state = raw_step(state, action, key)
        return state, observed(state), state.rewards[0], state.terminated

    env = jaxrl.make(name, backend="pgx", num_envs=2, max_episode_steps=limit)
    lanes = contract.check_jax(env, reset, step, limit=limit, steps=5 * limit, few_starts=True)
    assert contract.endings(lanes, limit) == {"terminated", "truncated"}


@pytest.mark.parametrize("game", ["asterix", "freeway", "seaquest", "space_invaders"])
def test_the_other_games_give_steps_that_fit_their_spaces(game):
    env = jaxrl.make(f"minatar-{game}", backend="pgx", num_envs=2, use_minimal_action_set=False)
    step = jax.eval_shape(lambda: env.step(KEY, env.reset(KEY), jax.numpy.array([0, 5]))[1])
    assert (env.action_space.n, step.obs.shape[:3]) == (6, (2, 10, 10))


def test_minatar_trains_from_the_command_line(capsys):
    flags = "--backend pgx --steps 16 --rollout-length 16 --epochs 1 --hidden 8 --eval-episodes 2 --no-progress"
    assert main(["train", "ppo", "minatar-breakout", *flags.split()]) == 0
    assert "over 2 episodes" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["tic_tac_toe", "kuhn_poker", "backgammon"])
def test_in_a_game_for_two_player_0_begins_and_each_gets_its_own_reward(name):
    env, rng = jaxrl.make(name, backend="pgx", num_envs=8), np.random.default_rng(0)
    now, step = jax.jit(env.reset)(KEY), jax.jit(env.step)
    first, running, repeats = np.array(now.state[0].current_player), np.ones(8, bool), 0
    assert set(first) == {0, 1}
    while running.any():
        raw, player = now.state[0], np.array(now.obs["player_to_move"])
        np.testing.assert_array_equal(player, raw.current_player != first)
        np.testing.assert_array_equal(now.obs["obs"], raw.observation)
        allowed = np.array(raw.legal_action_mask)
        now, outcome = step(jax.random.key(rng.integers(2**31)), now, (rng.random(allowed.shape) * allowed).argmax(1))
        rewards = np.array(now.state[0].rewards)
        np.testing.assert_array_equal([*outcome.reward.values()], rewards[range(8), [first, 1 - first]])
        running &= ~np.array(outcome.terminated)
        repeats += np.sum(running & (outcome.obs["player_to_move"] == player))
    assert (repeats > 0) == (name == "backgammon")


def test_the_built_in_tic_tac_toe_is_pgxs():
    rng, envs = np.random.default_rng(0), [jaxrl.make("TicTacToe-v0"), jaxrl.make("tic_tac_toe", backend="pgx")]
    envs, running = [env.resized(200) for env in envs], np.ones(200, bool)
    states, steps = [env.reset(KEY) for env in envs], [jax.jit(env.step) for env in envs]
    while running.any():
        actions = (rng.random((200, 9)) * states[0].obs["action_mask"]).argmax(1)
        states, outcomes = zip(*(step(KEY, now, actions) for step, now in zip(steps, states, strict=True)), strict=True)
        found = [(x.obs["obs"], x.obs["player_to_move"], *x.reward.values(), x.terminated) for x in outcomes]
        for ours, theirs in zip(*found, strict=True):
            np.testing.assert_array_equal(np.array(ours)[running], np.array(theirs)[running])
        running &= ~np.array(outcomes[0].terminated)


def test_the_benchmarks_solvers_give_the_known_answers():
    bets = {(): (0, 0, 0), (1,): (1 / 3, 0, 1), (0,): (0, 1 / 3, 1), (1, 0): (0, 1 / 3, 1)}  # Kuhn's equilibrium.
    nash = {(card, moves): each[card] for moves, each in bets.items() for card in range(3)}
    assert (games.kuhn_value(nash), games.kuhn_exploitability(nash)) == pytest.approx((-1 / 18, 0))
    assert 2 * games.kuhn_exploitability(dict.fromkeys(nash, 0.5)) == pytest.approx(11 / 12)
    assert games.tic_tac_toe_lines(lambda obs: obs["action_mask"].argmax())[2] > 0


def test_what_is_not_supported_is_refused():
    with pytest.raises(ValueError, match="sparrow_mahjong has 3 players"):
        jaxrl.make("sparrow_mahjong", backend="pgx")
    with pytest.raises(ValueError, match="hides from the players; use SelfPlayPPO"):
        jaxrl.train(jaxrl.AlphaZero(), jaxrl.make("kuhn_poker", backend="pgx"), steps=1)
    with pytest.raises(TypeError, match="needs a game such as"):
        jaxrl.envs.from_pgx("2048")


def test_each_step_has_its_count_as_info():
    (episode,) = jaxrl.data.record(None, jaxrl.make("2048", backend="pgx", max_episode_steps=3), episodes=1)
    assert {key: values.tolist() for key, values in episode.info.items()} == {"step_count": [1, 2, 3]}

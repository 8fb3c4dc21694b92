"""SelfPlayPPO and AlphaZero, on games whose answers are known."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxrl
from jaxrl.envs import Step, from_jax, wrappers
from jaxrl.envs.collecting import Collector, collect
from tests.helpers import KEY, RAW, assert_identical, close, stop_at

pytestmark = pytest.mark.slow


class Game(jaxrl.Record):
    observation_space = Dict(obs=Box(-9.0, 9.0, (2,)), player_to_move=Discrete(2))
    action_space = Discrete(2, start=3)

    def observe(self, time, player):
        return {"obs": jnp.float32(jnp.arange(2) == time), "player_to_move": player}

    def reset(self, key):
        return (0, 0), self.observe(0, 0)


class Pennies(Game):
    """Each picks a side unseen. Player 0 wins 3 for two heads and 1 for two tails, and otherwise loses 2.

    Each is indifferent when 3 p - 2 (1 - p) = -2 p + (1 - p), so the equilibrium is heads with p = 3 / 8 for both.
    """

    def step(self, key, state, action):
        time, first = state
        gain = time * jnp.array([[3, -2], [-2, 1]])[first, action - 3]
        return (time + 1, action - 3), Step(obs=self.observe(time + 1, 1), reward=(gain, -gain), terminated=time == 1)


class Prize(Game):
    """Player 0 keeps the turn, with action 3, or hands it over. Whoever moves next gets the prize from the other."""

    prize: float = 1.0
    hides_information: bool = jaxrl.static(default=False)

    def step(self, key, state, action):
        time, player = state
        gain = time * self.prize * (1 - 2 * player)  # Play beyond the end would earn ever more.
        player = jnp.where(time == 0, action - 3, player)
        return (time + 1, player), Step(obs=self.observe(time + 1, player), reward=(gain, -gain), terminated=time == 1)


def trained(agent, game, iterations):
    env = from_jax(game, num_envs=32)
    state = jaxrl.start(KEY, agent, env, steps=iterations * 32 * agent.rollout_length)
    return jaxrl.run(agent, env, state, iterations=iterations)[0].learner


def test_the_reference_stops_self_play_from_cycling():
    agent = jaxrl.SelfPlayPPO(hidden=(), rollout_length=32, minibatches=1, entropy_coef=0.0, learning_rate=0.003)

    def distance(reference_coef):
        learner = trained(agent.replace(reference_coef=reference_coef, reference_period=30), Pennies(), 480)
        return np.abs(agent.policy(learner, explore=False).output({"obs": np.eye(2)}).probs()[:, 0] - 3 / 8).max()

    assert distance(0.5) < 0.1
    assert distance(0.0) > 0.25


def test_each_player_bootstraps_from_its_own_turns_and_gets_the_rewards_in_between():
    agent, (length, lanes), rng = jaxrl.SelfPlayPPO(gamma=0.9, gae_lambda=0.7, **RAW), (9, 12), np.random.default_rng(0)
    learner = agent.init_learner(KEY, from_jax(Pennies(), num_envs=lanes).spec)
    terminated, truncated, ignored = rng.random((3, length, lanes)) < 0.12
    seen, players = rng.normal(size=(2, length, lanes, 2)).astype(np.float32), rng.integers(2, size=(2, length, lanes))
    goes_on = ~(terminated | truncated)[:-1]
    seen[0, 1:][goes_on], players[0, 1:][goes_on] = seen[1, :-1][goes_on], players[1, :-1][goes_on]
    obs, next_obs = ({"obs": seen[i], "player_to_move": players[i]} for i in range(2))
    rewards = rng.normal(size=(2, length, lanes)).astype(np.float32)
    rollout = jaxrl.Rollout(
        obs=obs,
        actions=ignored + 3,
        rewards=rewards.sum(0),
        terminated=terminated,
        truncated=truncated,
        next_obs=next_obs,
        member_rewards=dict(enumerate(rewards)),
        extras={"sample": ignored + 0, "log_prob": rewards[0]},
    )
    batch, next_values = jax.jit(agent.make_batch)(learner, rollout), np.asarray(agent.value(learner, next_obs))

    def target(begin, lane):
        player, total = players[0, begin, lane], 0.0
        for time in range(begin, length):
            total += 0.9 ** (time - begin) * rewards[player, time, lane]
            is_last, value = truncated[time, lane] or time == length - 1, next_values[time, lane]
            if terminated[time, lane]:
                return total
            if players[1, time, lane] == player:
                later = np.nan if is_last else target(time + 1, lane)
                return total + 0.9 ** (time - begin + 1) * (value if np.isnan(later) else 0.3 * value + 0.7 * later)
            if is_last:
                return np.nan

    expected = np.array([target(*place) for place in np.ndindex(length, lanes)])
    assert 10 < np.isnan(expected).sum() < 50
    close(np.where(batch.valid, batch.targets, np.nan), expected)


@pytest.mark.parametrize(("prize", "best"), [(1.0, 3), (-1.0, 4)])
def test_alphazero_takes_the_sign_from_who_moves_next_and_learns_nothing_from_random_moves(prize, best):
    agent = jaxrl.AlphaZero(hidden=(), simulations=6, rollout_length=4, learning_rate=0.02, random_moves=0.5)
    learner, obs = trained(agent, Prize(prize=prize), 100), {"obs": np.eye(2)}
    assert agent.policy(learner, explore=False).output(obs).probs()[0, best - 3] > 0.95
    close(agent.value(learner, obs), [1.0, prize], 0.05)


def test_alphazeros_search_alone_beats_random_play():
    agent, env = jaxrl.AlphaZero(hidden=(), simulations=400), jaxrl.make("TicTacToe-v0")
    learner = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(agent.init_learner, KEY, env.spec))
    searching, blind = agent.search_policy(learner), agent.policy(learner, explore=False)
    assert jaxrl.play_match(searching, None, env, games=40).losses <= 2
    assert jaxrl.play_match(blind, None, env, games=40).losses >= 8


def test_the_history_has_matches_which_survive_a_resume_and_the_policy_needs_only_the_board(tmp_path):
    agent = jaxrl.SelfPlayPPO(hidden=(16,), learning_rate=0.01, rollout_length=32, reference_period=1)
    env = jaxrl.make("TicTacToe-v0", num_envs=32)
    train = functools.partial(jaxrl.train, agent, env, steps=20_480, log_every=1024, eval_episodes=200)
    whole = train()
    random, earlier = (whole.history[f"eval_score_vs_{name}"] for name in ("random", "earlier"))
    assert np.isnan([*random[::2], *earlier[::2], earlier[1]]).all()
    assert np.isfinite([*random[1::2], *earlier[3::2]]).all()
    assert random[-1] > 0.6  # Random play has 0.5, with a standard error of 0.025.
    assert whole.plot().get_ylabel() == "eval score vs random"

    train(out=tmp_path, callbacks=[stop_at(5120)])
    resumed = train(out=tmp_path)
    assert_identical(resumed.state, whole.state)
    np.testing.assert_equal(resumed.history, whole.history)
    assert_identical(jaxrl.load(tmp_path).policy, whole.policy)

    for source in (tmp_path, whole.policy):
        learner = jaxrl.train(
            agent.replace(learning_rate=0.0, reference_period=9), env, steps=1, init=source
        ).state.learner
        assert_identical(learner.target.params["actor"], whole.policy.params)

    jaxrl.export(jaxrl.load_policy(tmp_path), tmp_path / "policy.jax")
    board = {"obs": np.zeros((9, 3, 3, 2), np.int8), "action_mask": np.eye(9, dtype=np.int8)}
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    assert exported.call(board).tolist() == whole.policy(board).tolist() == list(range(9))


@pytest.mark.parametrize("kind", [kind for kind in jaxrl.agents.BUILT_IN if hasattr(kind, "learn")])
def test_an_agent_is_for_games_or_for_other_tasks(kind):
    plays = kind in (jaxrl.SelfPlayPPO, jaxrl.AlphaZero)
    task, advice = ("CartPole-v1", "needs a game.*use PPO") if plays else ("TicTacToe-v0", "SelfPlayPPO or AlphaZero")
    agent = kind(expert=lambda obs: 0) if kind is jaxrl.DAgger else kind()
    with pytest.raises((ValueError, TypeError), match=f"{advice}|use train_offline"):
        jaxrl.train(agent, jaxrl.make(task), steps=1)
    with pytest.raises(ValueError, match=advice):
        agent.init(KEY, jaxrl.make(task).spec)


def test_what_would_be_wrong_in_a_game_is_refused(monkeypatch):
    class Unshared(Pennies):
        def step(self, key, state, action):
            state, step = super().step(key, state, action)
            return state, step.replace(reward=1.0)

    with pytest.raises(ValueError, match="reward must be a pair"):
        jaxrl.train(jaxrl.SelfPlayPPO(), from_jax(Unshared()), steps=1)
    hidden = wrappers.transform_reward(from_jax(Prize(hides_information=True)), jnp.sign)
    with pytest.raises(ValueError, match=r"hides from the players; use SelfPlayPPO"):
        jaxrl.train(jaxrl.AlphaZero(), hidden, steps=1)
    for wrapper in (wrappers.frame_stack, wrappers.action_repeat):
        with pytest.raises(ValueError, match="a game must keep its turns"):
            wrapper(from_jax(Pennies()), 2)
    monkeypatch.setitem(sys.modules, "mctx", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[mctx\]'"):
        jaxrl.train(jaxrl.AlphaZero(simulations=3), from_jax(Prize()), steps=1)


class Wages(Game):
    """Each move pays its player 1, and only a time limit ends the game."""

    def step(self, key, state, action):
        time, player = state
        return (time + 1, 1 - player), Step(obs=self.observe(time + 1, 1 - player), reward=(1 - player, player))


@pytest.mark.parametrize(
    ("agent", "targets"), [(jaxrl.SelfPlayPPO(), [1, 1]), (jaxrl.AlphaZero(simulations=2), [0, 0.5])]
)
def test_without_a_discount_a_time_limit_ends_the_game(agent, targets):
    env = from_jax(Wages(), max_episode_steps=2)
    agent = agent.replace(hidden=(2,), **({"td_lambda": 1.0, "random_moves": 0.0} if agent.uses_search else {}))

    @jax.jit
    def found():
        learner = agent.init_learner(KEY, env.spec)
        policy = agent.policy(learner, explore=True)
        rollout = collect(KEY, env, policy, Collector(episodes=env.reset(KEY), memory=None), 2)[1]
        return agent.make_batch(learner, rollout).targets

    close(found(), targets)


def test_a_match_counts_the_games_own_rewards_and_not_shaped_ones():
    env = wrappers.transform_reward(from_jax(Wages(), max_episode_steps=3), lambda reward: -10 * reward)
    assert jaxrl.play_match(None, None, env, games=2).returns.tolist() == [[2, 1], [1, 2]]

"""The real Pgx. These tests also run on the newest JAX, where it is the way to a compiled MinAtar."""

import jax
import pgx
import pytest

import jaxrl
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


def test_a_game_for_two_is_refused():
    with pytest.raises(ValueError, match="tic_tac_toe has 2 players"):
        jaxrl.make("tic_tac_toe", backend="pgx")
    with pytest.raises(TypeError, match="needs a game such as"):
        jaxrl.envs.from_pgx("2048")


def test_each_step_has_its_count_as_info():
    (episode,) = jaxrl.data.record(None, jaxrl.make("2048", backend="pgx", max_episode_steps=3), episodes=1)
    assert {key: values.tolist() for key, values in episode.info.items()} == {"step_count": [1, 2, 3]}

"""The real Jumanji."""

import jax
import jumanji
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete
from jumanji import wrappers
from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator

import jaxrl
from jaxrl.cli import main
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests import contract
from tests.helpers import KEY


def check(env, raw, *, limit, **options):
    """`raw` has a time limit that is never reached, so each of its endings is a real one."""
    raw_reset, raw_step = jax.jit(raw.reset), jax.jit(raw.step)

    def observed(step):
        obs = step.observation._asdict()
        return obs | {"action_mask": obs["action_mask"] | ~obs["action_mask"].any()}

    def reset(key):
        state, first = raw_reset(key)
        return state, observed(first)

    def step(key, state, action):
        state, step = raw_step(state, action)
        return state, observed(step), step.reward.sum(), step.last()

    return contract.check_jax(env, reset, step, limit=limit, **options)


def test_the_contract_where_a_snake_is_trapped_or_runs_out_of_time():
    size = {"num_rows": 3, "num_cols": 3}
    env = jaxrl.make("Snake-v1", backend="jumanji", num_envs=2, max_episode_steps=40, **size)
    lanes = check(env, jumanji.make("Snake-v1", **size), limit=40, steps=150, few_starts=True)
    assert contract.endings(lanes, 40) == {"terminated", "truncated"}
    # On this board the head can go all four ways only from the middle, so a full mask elsewhere was empty.
    assert any(step.obs["action_mask"].all() and not step.obs["obs"]["grid"][1, 1, 1] for step in lanes[0] + lanes[1])


def test_the_contract_with_a_mask_for_each_agent():
    env = jaxrl.make("Cleaner-v0", backend="jumanji", num_envs=2, time_limit=6)
    lanes = check(env, jumanji.make("Cleaner-v0"), limit=6)
    assert contract.endings(lanes, 6) == {"truncated"}  # A move into a wall would have ended it.


def test_ppo_never_opens_a_square_of_minesweeper_twice():
    raw = jumanji.make("Minesweeper-v0", generator=UniformSamplingGenerator(num_rows=3, num_cols=4, num_mines=1))
    env = jaxrl.envs.from_jumanji(raw, num_envs=8)
    assert env.action_space == MultiDiscrete([3, 4])
    agent = jaxrl.PPO(hidden=(8,), rollout_length=16, epochs=1)
    policy = agent.policy(jaxrl.train(agent, env, steps=256).state.learner, explore=True)
    start = Collector(episodes=env.reset(KEY), memory=None)
    rollout = jax.jit(collect, static_argnums=4)(KEY, env, policy, start, 50)[1]
    boards, (rows, columns) = np.reshape(rollout.obs["board"], (400, 3, 4)), np.reshape(rollout.actions, (400, 2)).T
    assert (boards[np.arange(400), rows, columns] == -1).all()
    assert (boards != -1).mean() > 0.2


def test_snake_trains_from_the_command_line_and_its_folder_evaluates(tmp_path, capsys):
    task = "Snake-v1 --backend jumanji --drop-keys step_count --max-episode-steps 10"
    flags = "--steps 16 --rollout-length 16 --epochs 1 --hidden 8 --eval-episodes 2 --no-progress --out"
    assert main(["train", "ppo", *task.split(), *flags.split(), str(tmp_path)]) == 0
    assert main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert "over 2 episodes" in capsys.readouterr().out


# One for each layout: nested dataclasses, real actions, a box of integers, masks of four axes and by machine.
@pytest.mark.parametrize("name", ["BinPack-v2", "SearchAndRescue-v0", "MultiCVRP-v0", "FlatPack-v0", "JobShop-v0"])
def test_a_task_gives_steps_that_fit_its_spaces(name):
    env = jaxrl.make(name, backend="jumanji", num_envs=2)

    def one_step(env):
        episodes = env.reset(KEY)
        return env.step(KEY, episodes, RandomPolicy(spec=env.spec).act(KEY, None, episodes.obs).action)[1]

    assert jax.eval_shape(one_step, env).reward.shape == (2,)


def test_a_wrapped_task_keeps_its_time_limit_apart_from_its_endings():
    raw = wrappers.MultiToSingleWrapper(jumanji.make("Snake-v1", time_limit=1))
    env = jaxrl.envs.from_jumanji(raw, max_episode_steps=5)
    episodes = jax.jit(env.reset)(KEY)
    step = jax.jit(env.step)(KEY, episodes, episodes.obs["action_mask"].argmax(-1))[1]
    assert (env.max_episode_steps, step.terminated.tolist(), step.truncated.tolist()) == (1, [False], [True])


def test_what_is_not_a_raw_task_is_refused():
    with pytest.raises(ValueError, match="wrapped in AutoResetWrapper"):
        jaxrl.envs.from_jumanji(wrappers.AutoResetWrapper(jumanji.make("Snake-v1")))
    with pytest.raises(TypeError, match="needs an environment such as"):
        jaxrl.envs.from_jumanji("Snake-v1")
    with pytest.raises(ValueError, match="did you mean 'Snake-v1'"):
        jaxrl.make("Snake-v0", backend="jumanji")

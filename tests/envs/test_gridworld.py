import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs import GridWorld
from tests.helpers import KEY, close


def optimal_q(world):
    """Value iteration with gamma = 1 on the world's own steps."""
    states, actions = np.indices((world.observation_space.n, 4))
    _, step = jax.jit(jax.vmap(jax.vmap(lambda s, a: world.step(KEY, s, a))))(states, actions)
    reward, ends, successor = (np.asarray(x) for x in (step.reward, step.terminated, step.obs))
    q = np.zeros(states.shape)
    for _ in range(100):
        q = reward + np.where(ends, 0.0, q.max(1)[successor])
    return q


@pytest.mark.parametrize(
    ("name", "best"), [("GridWorld-2x2-v0", 0.9), ("GridWorld-v0", 0.5), ("GridWorld-4room-v0", -0.3)]
)
def test_the_best_return(name, best):
    env = jaxrl.make(name)
    close(optimal_q(env.task)[env.task.reset(KEY)[0]].max(), best)
    assert env.max_episode_steps == 100


def test_the_optimal_values_of_the_smallest_map():
    close(optimal_q(GridWorld(map="2x2"))[:2], [[0.8, -5, 0.9, 0.8], [0.8, 1, 0.9, 0.9]])


@pytest.mark.parametrize("drawn", [["SF", "WG"], "SF\nWG", "\n  SF\r\n  WG\r\n"])
def test_on_a_map_of_ones_own_walls_block_and_fire_only_hurts(drawn):
    world = GridWorld(map=drawn)
    down, right = (world.step(KEY, 0, action)[1] for action in (2, 1))
    close([down.obs, down.reward, down.terminated], [0, -0.1, False])
    close([right.obs, right.reward, right.terminated], [2, -3, False])


@pytest.mark.parametrize(
    ("drawn", "message"),
    [(["S.", "."], "one length"), (["S?"], r"\['\?'\]"), (["..", ".G"], "one start"), ("4x5", "did you mean '4x4'")],
)
def test_a_bad_map_is_refused(drawn, message):
    with pytest.raises(ValueError, match=message):
        GridWorld(map=drawn)

"""What holds for every built-in task, and for a user's own JAX environment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Text

import jaxrl
from jaxrl.envs import Step, from_jax
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import KEY, Count, close


def play(env, length):
    begin = Collector(episodes=env.reset(KEY), memory=None)
    return collect(KEY, env, RandomPolicy(spec=env.spec), begin, length)[1:]


@pytest.mark.parametrize("name", jaxrl.envs.tasks())
def test_a_built_in_task_stays_in_its_spaces_and_chains_its_steps(name):
    env = jaxrl.make(name, num_envs=3, max_episode_steps=20)
    rollout, _ = jax.device_get(jax.jit(play, static_argnums=1)(env, 50))
    for step in (jax.tree.map(lambda x, time=time: x[time, 0], rollout) for time in range(50)):
        assert env.observation_space.contains(step.next_obs)
        assert env.action_space.contains(step.actions)
    ended = np.asarray(rollout.ended)[:-1]
    assert ended.sum() >= 6
    assert (rollout.first[1:] == ended).all()
    for obs, next_obs in zip(*map(jax.tree.leaves, (rollout.obs, rollout.next_obs)), strict=True):
        assert (obs[1:] == next_obs[:-1])[~ended].all()


def test_a_time_limit_truncates_and_keeps_the_final_observation():
    rollout, metrics = play(from_jax(Count(), max_episode_steps=2), 3)
    close(rollout.obs.ravel(), [0, 1, 0])
    close(rollout.next_obs.ravel(), [1, 2, 1])
    close(rollout.last_rewards.ravel(), [0, 1, 0])
    assert rollout.truncated.ravel().tolist() == [False, True, False]
    assert not rollout.terminated.any()
    assert metrics == {"episodes": 1, "episode_return": 3, "episode_length": 2}


def test_an_ending_at_the_time_limit_sets_both_flags():
    rollout, _ = play(from_jax(Count(ends_at=2), max_episode_steps=2), 3)
    assert rollout.terminated.ravel().tolist() == rollout.truncated.ravel().tolist() == [False, True, False]


def test_every_instance_and_every_episode_starts_differently():
    rollout, _ = play(jaxrl.make("CartPole-v1", num_envs=3, max_episode_steps=1), 4)
    assert len(np.unique(rollout.obs[..., 0])) == 12


def test_physics_are_leaves_that_vmap_can_vary():
    env = jaxrl.make("Pendulum-v1")

    def spin(gravity):
        return env.task.replace(gravity=gravity).step(KEY, jnp.array([np.pi / 2, 0.0]), jnp.zeros(1))[1].obs[2]

    close(jax.vmap(spin)(jnp.array([10.0, 20.0])), [0.75, 1.5])


def changed(**members):
    return type("Changed", (Count,), members)()


def stepping(result):
    return changed(step=lambda self, key, state, action: result(state))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Count, r"pass Count\(\)"),
        (object(), "lacks observation_space, action_space, reset, step"),
        (Count(ends_at="never"), r"Count.ends_at.*jaxrl.static"),
        (changed(observation_space=Text(3)), "observation_space is Text"),
        (changed(observation_space=Box(0, 1, (2,))), r"obs has shape \(1,\).*\(2,\)"),
        (changed(reset=lambda self, key: 0), r"reset must return \(state, obs\)"),
        (stepping(lambda s: (s, s, 0.0, False)), "gave 4 values"),
        (stepping(lambda s: (s, Step(obs=jnp.zeros(1), reward=jnp.zeros(2)))), "reward must be one number"),
        (stepping(lambda s: (s + 0.5, Step(obs=jnp.zeros(1), reward=0))), "int32 after reset but float32 after step"),
    ],
)
def test_a_faulty_environment_is_told_what_is_wrong(task, message):
    with pytest.raises((TypeError, ValueError), match=message):
        play(from_jax(task), 1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"gravty": 1}, "did you mean 'gravity'"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs must be at least 1"),
    ],
)
def test_make_refuses_what_it_does_not_know(name, options, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.make(name, **options)


def test_restart_begins_new_episodes_only_where_it_is_told_to():
    env = from_jax(Count(), num_envs=2)
    episodes, _ = env.step(KEY, env.reset(KEY), jnp.zeros(2, int))
    after = env.restart(KEY, episodes, where=jnp.array([True, False]))
    assert (after.obs.tolist(), after.length.tolist(), after.last_reward.tolist()) == ([[0], [1]], [0, 1], [0, 1])
    with pytest.raises(ValueError, match="where"):
        env.restart(KEY, episodes, where=jnp.ones((2, 1), bool))

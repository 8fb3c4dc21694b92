"""Each way of beginning episodes in a compiled rollout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.envs import Step, from_jax, restarts
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import KEY

COMPUTED = []  # An entry for each start state, where the task counts them.


class Settling(jaxrl.Record):
    """Observes a random mark of its episode, and its step. Its reset takes `settling` passes of a loop."""

    settling: int = jaxrl.static(default=600)
    counts: bool = jaxrl.static(default=False)
    end_chance: float = 0.05

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def reset(self, key):
        mark = jax.lax.fori_loop(0, self.settling, lambda _, x: -x, jax.random.normal(key))
        if self.counts:
            jax.debug.callback(COMPUTED.append, mark)
        return (state := jnp.array([mark, 0.0])), state

    def step(self, key, state, action):
        state += jnp.array([0.0, 1.0])
        return state, Step(obs=state, reward=1.0, terminated=jax.random.bernoulli(key, self.end_chance))


def two_rollouts(task, num_envs, length):
    env = from_jax(task, num_envs=num_envs)

    def once(collector, key):
        return collect(key, env, RandomPolicy(spec=env.spec), collector, length)[:2]

    def both():
        return jax.lax.scan(once, Collector(episodes=env.reset(KEY), memory=()), jax.random.split(KEY))[1]

    return jax.tree.map(lambda x: np.concatenate(x), jax.jit(both)())


@pytest.mark.parametrize(
    ("platform", "settling", "bytes_ahead"),
    [("cpu", 2, 2**24), ("cpu", 2, 0), ("gpu", 2, 0), ("cpu", 600, 0), ("gpu", 600, 0), ("gpu", 20_000, 0)],
    ids=["ahead", "conditional", "always", "on-demand", "pool", "too-costly-for-a-pool"],
)
def test_ended_episodes_start_anew_and_keep_their_final_observation(monkeypatch, platform, settling, bytes_ahead):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(restarts, "MAX_BYTES_DRAWN_AHEAD", bytes_ahead)
    rollout = two_rollouts(Settling(settling=settling, end_chance=0.15), num_envs=64, length=100)
    obs, ended = rollout.obs, rollout.terminated[:-1]
    np.testing.assert_array_equal(rollout.next_obs, obs + np.float32([0, 1]))
    np.testing.assert_array_equal(obs[1:][~ended], rollout.next_obs[:-1][~ended])
    assert not obs[1:][ended][:, 1].any()
    starts = [obs[1:, lane, 0][ended[:, lane]] for lane in range(64)]
    assert all(len(set(each)) == len(each) for each in starts)
    distinct = len(set(np.concatenate(starts)))
    assert distinct == 2 * 64 if (platform, settling) == ("gpu", 600) else distinct > 0.99 * ended.sum()


def test_on_a_cpu_costly_resets_are_computed_only_as_episodes_end():
    COMPUTED.clear()
    ended = two_rollouts(Settling(counts=True, end_chance=0.01), num_envs=64, length=20).terminated
    jax.effects_barrier()
    assert ended.sum() <= len(COMPUTED) - 64 <= 4 * ended.sum() < ended.size / 10

"""What every backend must satisfy: `train` stores the transitions that a plain loop over the raw environment gives.

A backend is tested by being passed to `check`, with a `raw(lane, seeds)` that returns an object with
`reset(stored) -> obs` and `step(stored) -> (obs, reward, terminated, truncated)`, where `stored` is the transition.
"""

from collections.abc import Mapping

import jax
import numpy as np
from gymnasium.spaces import Box, Dict

import jaxrl
from jaxrl.envs.host.env import seeds_from
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import KEY


class Recorder(jaxrl.agents.OffPolicyAgent):
    """Acts at random, and fills the buffer as the off-policy agents do."""

    rollout_length, buffer_size, warmup_steps, gamma = 5, 2000, 0, 0.5

    def init_learner(self, key, spec):
        return jaxrl.agents.Learner(spec=spec, normalizers=self.make_normalizers(spec))

    def policy(self, learner, *, explore):
        return RandomPolicy(spec=learner.spec)

    def learn(self, key, state, rollout, progress):
        return self.store(state, rollout), {}


def record(env, steps):
    """Each environment's stored transitions in order, and the run's history."""
    result = jaxrl.train(Recorder(), env, steps=steps * env.num_envs, log_every=steps * env.num_envs)
    buffer, state = Recorder().make_buffer(), result.state.agent.replay
    lanes = []
    for lane, size in enumerate(state.ring.sizes.tolist()):
        slots = lane * state.ring.length + np.arange(size)
        data = jax.device_get(jax.jit(buffer._read)(state, slots, np.ones(size)))
        lanes.append([jax.tree.map(lambda x, t=t: x[t], data) for t in range(size)])
    return lanes, result.history


def check(env, raw, *, steps=20, fillers=False, tolerance=1e-6, reports=True):
    """Returns the lanes."""
    lanes, history = record(env, steps)
    episodes = []

    def same(stored, expected):
        stored = stored["obs"] if isinstance(env, jaxrl.envs.JaxEnv) else stored
        expected = jax.tree.structure(stored).flatten_up_to(expected)
        for ours, theirs in zip(jax.tree.leaves(stored), expected, strict=True):
            np.testing.assert_allclose(ours, np.reshape(theirs, ours.shape), rtol=tolerance, atol=tolerance)

    for lane, transitions in enumerate(lanes):
        plain, rewards, resets = raw(lane, seeds_from(KEY, env.num_envs)), [], -1
        for stored in transitions:
            if not rewards:
                obs, resets = plain.reset(stored), resets + 1
            same(stored.obs, obs)
            obs, reward, terminated, truncated = plain.step(stored)
            same(stored.next_obs, obs)
            np.testing.assert_allclose(stored.rewards, np.reshape(reward, ()), rtol=tolerance, atol=tolerance)
            assert stored.discounts == (0 if terminated else 0.5)
            rewards.append(np.reshape(reward, ()))
            if terminated or truncated:
                episodes.append((sum(rewards), len(rewards)))
                rewards = []
        assert resets > 0
        assert len(transitions) + fillers * resets in ((steps,) if rewards or not fillers else (steps - 1, steps))
    if reports:
        assert history["episodes"] == [len(episodes)]
        reported = history["episode_return"][0], history["episode_length"][0]
        np.testing.assert_allclose(reported, np.mean(episodes, axis=0), rtol=max(tolerance, 1e-5))
    return lanes


class Plain:
    """A Gymnasium environment, seeded once."""

    def __init__(self, env, seed):
        self.env, self.seed = env, seed

    def reset(self, stored):
        (obs, _), self.seed = self.env.reset(seed=self.seed), None
        return obs

    def step(self, stored):
        return self.env.step(stored.actions)[:4]


class KeySpy(jaxrl.Record):
    """Adds the key of each reset and step to the observation, so that a plain loop can use the same ones.

    A mask is repeated at the top, where the random policy looks for it.
    """

    task: object

    @property
    def observation_space(self):
        return Dict(self.observed(self.task.observation_space, Box(0, 2**32 - 1, (2,), np.uint32)))

    def observed(self, obs, key):
        has_mask = isinstance(obs, Mapping) and "action_mask" in list(obs)
        return {"obs": obs, "key": key} | ({"action_mask": obs["action_mask"]} if has_mask else {})

    @property
    def action_space(self):
        return self.task.action_space

    def reset(self, key):
        state, obs = self.task.reset(key)
        return state, self.observed(obs, jax.random.key_data(key))

    def step(self, key, state, action):
        state, step = self.task.step(key, state, action)
        return state, step.replace(obs=self.observed(step.obs, jax.random.key_data(key)))


def check_jax(env, reset, step, *, limit, few_starts=False, **options):
    """`reset(key) -> (state, obs)` and `step(key, state, action) -> (state, obs, reward, terminated)` are raw.

    No two episodes may begin alike, unless the task has `few_starts`; then not all may.
    """
    starts = []

    class PlainJax:
        def reset(self, stored):
            (self.state, obs), self.time = reset(stored.obs["key"]), 0
            starts.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(obs)]))
            return obs

        def step(self, stored):
            self.state, *rest = step(stored.next_obs["key"], self.state, stored.actions)
            self.time += 1
            return *rest, self.time == limit

    spied = jaxrl.envs.from_jax(KeySpy(task=env.task), num_envs=env.num_envs, max_episode_steps=env.max_episode_steps)
    lanes = check(spied, lambda lane, seeds: PlainJax(), **options)
    assert len(np.unique(starts, axis=0)) >= (2 if few_starts else len(starts))
    return lanes


def endings(lanes, limit):
    """Which of "terminated" and "truncated" the stored episodes met, so that a test knows that it saw both."""
    found = set()
    for transitions in lanes:
        length = 0
        for stored in transitions:
            length += 1
            if stored.discounts == 0 or length == limit:
                found.add("terminated" if stored.discounts == 0 else "truncated")
                length = 0
    return found

"""Assertions and small tasks that several test files use."""

import contextlib
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.envs import Step

ALGORITHMS = {cls.__name__.lower(): cls for cls in jaxrl.agents.BUILT_IN if not issubclass(cls, jaxrl.BC)}
RELEASED_ALGORITHMS = ("appo", "dads", "ddpg", "dqn", "maddpg", "maml", "memoryddpg", "ppo", "sac", "td3")
KEY = jax.random.key(0)


RAW = {"normalize_observations": False, "normalize_rewards": False}


def close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def finite_differences(function, x, step=1e-2):
    """Central differences of a scalar function of one array."""
    x = np.asarray(x)
    bumps = step * np.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    return np.array([(function(x + bump) - function(x - bump)) / (2 * step) for bump in bumps]).reshape(x.shape)


def differ(first, second):
    return any(not np.array_equal(a, b) for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def large_copies(lowered, elements):
    """Evidence that a program with a donated state duplicates an array of at least this many elements."""
    is_changed = "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]
    compiled = lowered.compile({"xla_cpu_use_fusion_emitters": True} if is_changed else None)
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", compiled.as_text())
    found = [f"copy of [{shape}]" for shape in shapes if np.prod([int(n) for n in shape.split(",")]) >= elements]
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return found + [f"{scratch} bytes of scratch memory"] * (scratch >= elements)


class Probe(jaxrl.Record):
    """Tiny tasks that each test one ability. They differ only in leaves, so they share a compilation.

    The observation is (sign, time). The sign is drawn at reset and flips at each step. The one reward comes at the
    last step: `base + by_sign * sign`, plus `by_match` times how well the action agrees with the sign.
    """

    discrete: bool = jaxrl.static()
    length: float = 1.0
    truncates: float = 0.0
    base: float = 0.0
    by_sign: float = 0.0
    by_match: float = 0.0

    observation_space = Box(-2.0, 2.0, (2,))

    @property
    def action_space(self):
        return Discrete(2, start=3) if self.discrete else Box(1.0, 5.0, (1,))

    def reset(self, key):
        state = jnp.array([jax.random.rademacher(key, ()), 0.0])
        return state, state

    def step(self, key, state, action):
        sign, time = state
        lean = 2.0 * (action - 3) - 1 if self.discrete else (action[0] - 3) / 2
        last = time + 1 >= self.length
        reward = last * (self.base + self.by_sign * sign + self.by_match * sign * lean)
        state = jnp.array([-sign, jnp.where(last, 0.0, time + 1)])
        cut = self.truncates > 0
        return state, Step(obs=state, reward=reward, terminated=last & ~cut, truncated=last & cut)


class Count(jaxrl.Record):
    """Observes its episode's step number, earns that number plus one, and ends at `ends_at`."""

    ends_at: int = 10**9
    bad_reward_at: int = -1
    bad_obs_at: int = -1

    observation_space = Box(0.0, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, state, action):
        state += 1
        obs = jnp.where(state == self.bad_obs_at, jnp.inf, state)[None]
        reward = jnp.where(state == self.bad_reward_at, jnp.nan, state)
        return state, Step(obs=obs, reward=reward, terminated=state >= self.ends_at)


def assert_identical(first, second):
    """Two pytrees are equal bit for bit, keys included."""

    def plain(leaf):
        return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    assert jax.tree.structure(first) == jax.tree.structure(second)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(plain(ours), plain(theirs), strict=True, err_msg=jax.tree_util.keystr(path))


def stop_at(step, error=jaxrl.StopTraining):
    def callback(report):
        if report.step >= step:
            raise error

    return callback


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

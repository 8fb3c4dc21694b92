"""Python environments for the tests. Workers import this file, so it imports no JAX."""

import collections
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple


class Walk(gymnasium.Env):
    """A random walk with every kind of observation. It ends at random, or is cut short after 4 steps."""

    observation_space = Dict(
        position=Box(-np.inf, np.inf, (2,)),
        more=Tuple([Discrete(5, start=-1), Dict(bits=MultiBinary(2), dice=MultiDiscrete([3, 6]))]),
        pixels=Box(0, 255, (3, 2), np.uint8),
    )
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position = 0, self.np_random.normal(size=2).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.position = self.time + 1, self.position + np.float32(action + 0.25)
        return self.observe(), float(self.time * action), bool(self.np_random.random() < 0.2), self.time == 4, {}

    def observe(self):
        inner = {"bits": self.np_random.integers(2, size=2, dtype=np.int8), "dice": self.np_random.integers([3, 6])}
        pixels = self.np_random.integers(256, size=(3, 2), dtype=np.uint8)
        return {"position": self.position, "more": (self.time - 1, inner), "pixels": pixels}


class ReusingWalk(Walk):
    """The same, in one array that it overwrites."""

    def __init__(self):
        self.buffer = np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = self.position
        return super().observe() | {"position": self.buffer}


class MessyWalk(ReusingWalk):
    """The same, as people write it."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        reward = int(reward) if self.time % 2 else np.array([reward])
        info = {"open": (x for x in ()), "changes": [0] * self.time if self.time % 2 else "text", 3: None}
        return obs, reward, int(terminated), np.array([truncated], int), info

    def observe(self):
        obs = super().observe()
        time, inner = obs["more"]
        inner = {"bits": inner["bits"].astype(bool), "dice": inner["dice"].tolist()}
        position = obs["position"] if self.time % 2 else obs["position"].tolist()
        return collections.OrderedDict(pixels=obs["pixels"].astype(float), position=position, more=[[time], inner])


class Counter(gymnasium.Env):
    """Observes its step number, earns 1, and is cut short after 2 steps. `at_step` runs in each step."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, at_step=None, folder=None):
        self.at_step, self.steps, self.closed = at_step, 0, False
        self.marker = folder and Path(folder) / f"{os.getpid()}-{id(self)}"
        if self.marker:
            self.marker.touch()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        result = np.array([self.time], np.float32), 1.0, False, self.time == 2, {}
        return (self.at_step and self.at_step(self, result)) or result

    def close(self):
        self.closed = True
        if self.marker:
            self.marker.unlink()


class Closing(Counter):
    """An instance that has been reset calls `at_close` before it closes."""

    def __init__(self, at_close, at_step=None, folder=None):
        super().__init__(at_step, folder)
        self.at_close, self.time = at_close, None

    def close(self):
        if self.time is not None:
            self.at_close()
        super().close()


class Awkward(Exception):
    def __init__(self, motor, *, volts):
        super().__init__(f"motor {motor} got {volts} V")


def fail(env, result):
    raise KeyError("no such motor")


def fail_awkwardly(env, result):
    raise Awkward(3, volts=400)


def fail_unpicklably(env, result):
    raise ValueError(lambda: None)


def die(env, result):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(env, result):
    print("stepping", flush=True)
    time.sleep(600)


class Match(gymnasium.Env):
    """One step, which earns 1 less the action's distance from the sum of two parts of the observation, modulo 3."""

    observation_space = Dict(first=Dict(colour=Discrete(3), noise=Box(-1, 1, (2,))), second=Tuple([MultiBinary(1)]))

    def __init__(self, continuous=False):
        self.action_space = Box(0.0, 2.0, (), np.float64) if continuous else Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        colour, bit = self.np_random.integers([3, 2])
        self.goal = (colour + bit) % 3
        self.obs = {"first": {"colour": colour, "noise": self.np_random.uniform(-1, 1, 2)}, "second": ([bit],)}
        return self.obs, {}

    def step(self, action):
        return self.obs, 1 - abs(action - self.goal), True, False, {}


def hang_late(env, result):
    return env.steps > 20 and hang(env, result)


def fail_late(env, result):
    return env.steps > 20 and fail(env, result)


class Offset(Counter):
    """Counts from `start` for ever. It refuses to run in a worker that could reach an accelerator."""

    def __init__(self, start):
        super().__init__()
        self.start = start

    def reset(self, *, seed=None, options=None):
        return super().reset()[0] + self.start, {}

    def step(self, action):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        assert sys.modules["jax"].config.jax_platforms == "cpu"
        return super().step(action)[0] + self.start, 1.0, False, False, {}


class TalkingWalk(Walk):
    """The same, with text at two depths."""

    observation_space = Dict(Walk.observation_space.spaces | {"mission": Text(9), "radio": Dict(said=Text(9))})

    def observe(self):
        return super().observe() | {"mission": "walk", "radio": {"said": "go" * self.time or "wait"}}


def normalized():
    return gymnasium.wrappers.NormalizeObservation(Counter())


def jax_modules(pool):
    return {"jax", "jaxlib", "flax", "optax"} & sys.modules.keys()

"""An environment behaves in a worker as it does in this process."""

import os
import random
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import jaxrl
from jaxrl.envs import from_gymnasium, registry
from jaxrl.envs.host import acting, collecting, workers
from jaxrl.envs.host.env import opened
from tests.agents.cases import init_learner
from tests.helpers import KEY
from tests.host import python_envs
from tests.host.python_envs import Closing, Counter

pytestmark = pytest.mark.xdist_group("workers")

SCRIPT = """
import enum, pickle, sys, threading
import gymnasium, jax, numpy as np
from gymnasium.envs.registration import WrapperSpec
from gymnasium.spaces import Box, Discrete
import jaxrl

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_prng_impl", "rbg")
np.seterr(over="raise")
CALLS = []

class Metres(Box):
    def count(self):
        CALLS.append(0)

class Gear(enum.Enum):
    LOW = 1

class Stalled(Exception):
    def count(self):
        CALLS.append(0)

class Mine(gymnasium.Env):
    observation_space, action_space = Metres(-1, 1, (1,)), Discrete(2)

    def __init__(self, gear):
        self.gear, self.steps = gear, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        Metres.steps = getattr(Metres, "steps", 0) + 1
        if self.steps == 20:
            jax_settings = str(jax.numpy.zeros(()).dtype), str(jax.random.key(0).dtype)
            gear = pickle.loads(pickle.dumps(self.gear))
            raise Stalled(gear, Gear.LOW, Metres.steps, jax_settings, np.geterr()["over"], sys.argv[1:], self.scale)
        return np.zeros(1, np.float32), 1.0, False, False, {}

class Scaled(gymnasium.Wrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        env.unwrapped.scale = scale

wrappers = (WrapperSpec("Scaled", "__main__:Scaled", {"scale": 3}),)
gymnasium.register("Locked-v0", Mine, kwargs={"gear": threading.Lock()})
gymnasium.register("Mine-v0", "__main__:Mine", kwargs={"gear": Gear.LOW}, additional_wrappers=wrappers)
agent = jaxrl.PPO(hidden=(), rollout_length=8, epochs=1, minibatches=1)
try:
    jaxrl.train(agent, jaxrl.envs.from_gymnasium(lambda: gymnasium.make("Mine-v0"), processes=1), steps=24)
except Stalled as error:
    assert error.args == (Gear.LOW, Gear.LOW, 20, ("float64", "key<rbg>"), "raise", ["--fast"], 3), error.args
    error.count(), Mine.observation_space.count()
    assert CALLS == [0, 0], "the script's classes must keep the script's globals"
else:
    sys.exit("the environment did not get to its step 20")
"""


def test_a_worker_has_the_scripts_ids_classes_and_settings():
    done = subprocess.run([sys.executable, "-c", SCRIPT, "--fast"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_worker_that_imports_jax_late_gets_its_settings():
    def report(env, result):
        before = "jax" in sys.modules
        import jax.numpy as jnp

        raise RuntimeError(before, str(jnp.zeros(()).dtype))

    with jax.enable_x64(), started(partial(Counter, report), 1) as episodes:
        episodes.reset([0])
        with pytest.raises(RuntimeError) as caught:
            step(episodes)
    assert caught.value.args == (False, "float64")


@pytest.mark.parametrize("name", ["CartPole-v1", "tests.host.python_envs:MessyWalk"])
def test_a_worker_plays_a_rollout_without_importing_jax(name):
    wrappers = [{"type": "FrameStackObservation", "stack_size": 2}] if name == "CartPole-v1" else []
    env = registry.make_with(name, {}, backend="gymnasium", processes=1, wrappers=wrappers)
    agent = jaxrl.PPO(hidden=(), normalize_observations=False)
    policy = agent.policy(init_learner(agent, env.spec), explore=True)
    with opened(env, size=1, seed=0) as episodes:
        episodes.reset([0])
        actor = acting.actor_for(KEY, policy, None, episodes, rollout_length=8)
        assert collecting.collect(episodes, actor, 8)[0].rewards.shape == (8, 1)
        assert name != "CartPole-v1" or actor.time == 0, "the worker should have acted"
        assert episodes.pool.call(python_envs.jax_modules, lambda _: []) == [set()]


def step(episodes):
    return episodes.pool.step([np.zeros(episodes.size, int)])


def started(factory, processes, size=None):
    size = size or max(processes, 1)
    return opened(from_gymnasium(factory, num_envs=size, processes=processes), size=size, seed=0)


def test_a_registered_id_that_cannot_be_sent_is_named(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setitem(gymnasium.registry, "Locked-v0", EnvSpec("Locked-v0", lambda: lock and Counter()))
    with (
        pytest.raises(TypeError, match=r"Locked-v0 must be picklable.*lock"),
        started(partial(gymnasium.make, "Locked-v0"), 1),
    ):
        pass


@pytest.fixture
def _seeded():
    numpy, python = np.random.get_state(), random.getstate()
    np.random.seed(5)
    random.seed(6)
    yield
    np.random.set_state(numpy)
    random.setstate(python)


@pytest.mark.usefixtures("_seeded")
def test_seeded_global_generators_go_on_in_the_first_worker_and_branch_in_the_others():
    rand, numpy, python = np.random.rand, np.random.RandomState(5), random.Random(6)
    noisy = partial(Counter, lambda env, result: (result[0], rand() + 2 * random.random(), *result[2:]))

    def rewards(episodes):
        episodes.reset([0] * episodes.size)
        return step(episodes).rewards.tolist()

    with started(noisy, 2) as episodes:
        first, second = rewards(episodes)
    assert first == numpy.rand() + 2 * python.random()
    assert (np.random.rand(), random.random()) == (numpy.rand(), python.random())

    np.random.seed(5)
    random.seed(6)
    with started(noisy, 2) as episodes, started(noisy, 1) as evaluation:
        assert rewards(episodes) == [first, second]
        assert len({first, second, *rewards(evaluation)}) == 3


def test_a_slow_close_is_awaited_after_an_error_too_but_a_deaf_worker_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_RESPOND", 1.0)
    slow = partial(Closing, partial(time.sleep, 2.5), folder=tmp_path)
    deaf = partial(Counter, lambda *_: sum(range(10**14)))  # It holds the GIL, so no signal handler runs.
    failing = partial(slow, lambda *given: time.sleep(0.2) or python_envs.fail(*given))
    env = from_gymnasium([partial(slow, python_envs.hang), deaf, failing], processes=3)

    def run():
        with opened(env, size=3, seed=0) as episodes:
            episodes.reset([0, 0, 0])
            step(episodes)

    with pytest.raises(KeyError, match="no such motor"):
        run()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("processes", "at_close", "error", "message", "left"),
    [
        (0, partial(os.stat, "no such log"), FileNotFoundError, "no such log", 0),
        (1, partial(os.stat, "no such log"), FileNotFoundError, "no such log", 0),
        (1, partial(os._exit, 3), RuntimeError, "died while closing its environments: it exited with status 3", 1),
    ],
)
def test_a_failing_close_is_raised(tmp_path, processes, at_close, error, message, left):
    env = from_gymnasium([partial(Counter, folder=tmp_path), partial(Closing, at_close)], processes=processes)
    with pytest.raises(error, match=message), opened(env, size=2, seed=0) as episodes:
        episodes.reset([0, 0])
    assert len(list(tmp_path.iterdir())) == left

"""Bad environments get a clear error, and whatever we opened is closed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import jaxrl
from jaxrl.cli import main
from jaxrl.envs import StackedBox, from_gymnasium
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.contract import Recorder
from tests.host import python_envs
from tests.host.python_envs import Counter, Walk

pytestmark = pytest.mark.xdist_group("failures")


def train(env, **options):
    return jaxrl.train(Recorder(), env, steps=20, **options)


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


@pytest.mark.parametrize("processes", [0, 2])
def test_a_finished_run_closes_everything(tmp_path, processes):
    before = children()
    result = train(from_gymnasium(partial(Counter, folder=tmp_path), num_envs=2, processes=processes), eval_every=20)
    assert result.history["eval_return"][-1] == 2
    assert (list(tmp_path.iterdir()), children()) == ([], before)


@pytest.mark.parametrize(
    ("processes", "at_step", "error", "message"),
    [
        (0, python_envs.fail, KeyError, "no such motor"),
        (2, python_envs.fail, KeyError, r"(?s)no such motor.*python_envs.py.*in fail"),
        (2, python_envs.fail_awkwardly, RuntimeError, "Awkward: motor 3 got 400 V"),
        (2, python_envs.die, RuntimeError, r"worker \d+ died: signal 9"),
    ],
)
def test_a_failure_surfaces_even_while_another_worker_hangs(tmp_path, processes, at_step, error, message):
    before = children()
    other = partial(Counter, python_envs.hang if processes else None, tmp_path)
    failing = partial(Counter, at_step, None if at_step is python_envs.die else tmp_path)
    with pytest.raises(error, match=message):
        train(from_gymnasium([other, failing], processes=processes))
    assert (list(tmp_path.iterdir()), children()) == ([], before)


def test_a_factory_that_fails_in_a_worker_surfaces():
    parent = os.getpid()
    with pytest.raises(ZeroDivisionError):
        train(from_gymnasium(lambda: Counter() if os.getpid() == parent else 1 / 0, num_envs=2, processes=1))


def test_a_dead_worker_of_gymnasiums_own_surfaces():
    made = []

    def factory():
        made.append(AsyncVectorEnv([partial(Counter, python_envs.die), Counter], context="spawn"))
        return gymnasium.vector.VectorWrapper(made[-1])

    with pytest.raises(RuntimeError, match="a worker may have died"):
        train(from_gymnasium(factory))
    assert not any(process.is_alive() for vector in made for process in vector.processes)


SCRIPT = """
import sys
import gymnasium
import jaxrl
from tests.contract import Recorder
from tests.host.python_envs import Counter, hang

class Mine(Counter):
    def __init__(self):
        super().__init__(hang if sys.argv[3] == "hangs" else lambda *_: print("stepping", flush=True), sys.argv[1])

gymnasium.register("Mine-v0", entry_point="__main__:Mine")
jaxrl.train(Recorder(), jaxrl.make("Mine-v0", num_envs=2, processes=int(sys.argv[2])), steps=10**9)
"""


@pytest.mark.parametrize(
    ("processes", "mood", "how"),
    [(0, "hangs", signal.SIGINT), (2, "hangs", signal.SIGINT), (2, "runs", signal.SIGKILL)],
)
def test_a_script_that_is_stopped_leaves_nothing_open(tmp_path, processes, mood, how):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(processes), mood]
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command[2] = interruptible + SCRIPT
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as script:
        try:
            assert script.stdout.readline().startswith(b"stepping")
            workers = psutil.Process(script.pid).children()
            os.killpg(script.pid, how)
            script.communicate(timeout=60)  # The pipe ends once the workers have gone too.
        finally:
            script.kill()
    assert len(workers) == processes
    assert list(tmp_path.iterdir()) == []
    assert how == signal.SIGKILL or not any(worker.is_running() for worker in workers)


def test_an_instance_is_neither_closed_nor_used_for_evaluation_during_training():
    mine, other = Counter(), Counter()
    env = from_gymnasium(mine)
    for eval_env in (None, from_gymnasium(gymnasium.Wrapper(mine))):
        with pytest.raises(ValueError, match="pass an eval_env"):
            train(env, eval_every=10, eval_env=eval_env)
    with pytest.raises(ValueError, match="already in use"):
        train(env, callbacks=[lambda report: jaxrl.evaluate(report.policy, env)])
    mine.steps = 0
    train(env, eval_every=10, eval_episodes=3, eval_env=from_gymnasium(other))
    assert (mine.steps, other.steps, mine.closed, other.closed) == (20, 12, False, False)


def test_a_factory_that_returns_one_instance_is_refused():
    mine = Counter()
    with pytest.raises(ValueError, match="must make a new one"):
        train(from_gymnasium(lambda: mine, num_envs=2))


class OldStep(Counter):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class OldReset(Counter):
    def reset(self):
        return np.zeros(1)


class BareReset(Counter):
    def reset(self, seed=None):
        return np.zeros(2)


@pytest.mark.parametrize("factory", [OldStep, OldReset, BareReset, lambda: gymnasium.wrappers.TimeLimit(OldStep(), 5)])
def test_the_old_api_gets_directions(factory):
    with pytest.raises(TypeError, match=r"old Gym API.*\(obs, reward, terminated, truncated, info\)"):
        train(from_gymnasium(factory))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda obs: obs.pop("pixels"), r"obs\['pixels'\] is missing"),
        (lambda obs: obs.update(speed=1), r"obs\['speed'\] is not in its space"),
        (lambda obs: obs.update(position=[1, 2, 3]), r"obs\['position'\] has shape \(3,\)"),
        (lambda obs: obs.update(position=[1, [2]]), r"obs\['position'\] is not an array"),
        (lambda obs: obs.update(position=None), r"obs\['position'\] must hold real numbers"),
        (lambda obs: obs.update(pixels=np.full((3, 2), 0.5)), r"obs\['pixels'\] holds 0.5"),
        (lambda obs: obs.update(pixels=np.full((3, 2), 256)), r"obs\['pixels'\] holds 256"),
        (lambda obs: obs.update(more=obs["more"][:1]), r"obs\['more'\] must be a tuple of 2"),
        (lambda obs: obs.update(more=(4, obs["more"][1])), r"obs\['more'\]\[0\] holds 4, which is outside"),
        (lambda obs: obs["more"][1].update(dice=[3, 0]), r"obs\['more'\]\[1\]\['dice'\] holds 3"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(change, message):
    class Wrong(Walk):
        def observe(self):
            change(obs := super().observe())
            return obs

    with pytest.raises((TypeError, ValueError), match=message):
        train(from_gymnasium(Wrong))


def test_an_unsupported_space_is_named():
    env = Counter()
    env.observation_space = Dict(fine=Discrete(2), mission=Text(5))
    with pytest.raises(TypeError, match=r"observation_space\['mission'\] is Text"):
        from_gymnasium(env)


def test_a_stack_that_does_not_slide_is_refused():
    env = Counter(lambda env, result: (np.array([[7.0], [8.0]]), *result[1:]))
    env.reset()
    env.observation_space, env.reset = StackedBox(Box(0, 9, (2, 1))), lambda seed: (np.zeros((2, 1)), {})
    with pytest.raises(ValueError, match="changed its older frames"):
        train(from_gymnasium(env))


@pytest.mark.parametrize(("place", "quantity"), [(0, "observation"), (1, "reward")])
def test_a_nan_is_named_with_its_step_and_never_reaches_the_environment(place, quantity):
    class Careful(Counter):
        action_space = Box(-1, 1, (1,))

        def step(self, action):
            assert np.isfinite(action).all()
            result = list(super().step(action))
            result[place] *= np.nan if self.steps == 7 else 1
            return result

    with pytest.raises(jaxrl.TrainingError) as caught:
        jaxrl.train(jaxrl.PPO(rollout_length=4, hidden=(), minibatches=1), from_gymnasium(Careful), steps=20)
    assert (caught.value.quantity, caught.value.step) == (quantity, 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_gymnasium(Counter(), num_envs=2), "for more, pass one factory"),
        (lambda: from_gymnasium(Counter(), processes=1), "pass a factory"),
        (lambda: from_gymnasium([Counter, Walk]), "the same spaces"),
        (lambda: from_gymnasium(lambda: 3), "int is not an environment"),
        (lambda: from_gymnasium(SyncVectorEnv([Counter]), max_episode_steps=3), "its own time limit"),
        (
            lambda: train(from_gymnasium(partial(Counter, threading.Lock()), processes=1)),
            "picklable",
        ),
        (lambda: train(Counter()), "from_gymnasium"),
        (lambda: jaxrl.start(None, Recorder(), from_gymnasium(Counter), steps=1), "use jaxrl.train"),
        (lambda: jaxrl.make("FrozenLak-v1"), "did you mean 'FrozenLake-v1'"),
        (lambda: jaxrl.make("CartPole-v1", backend="gymnasum"), "did you mean 'gymnasium'"),
        (lambda: jaxrl.make("CartPole-v1", processes=2), "for the backends 'gymnasium'"),
        (lambda: jaxrl.envs.wrappers.frame_stack(from_gymnasium(Counter), 2), "Gymnasium's wrappers"),
    ],
)
def test_misuse_says_what_to_do(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_awkward_error_from_a_factory_of_async_environments_surfaces():
    factory = partial(AsyncVectorEnv, [partial(Counter, python_envs.fail_awkwardly)], context="spawn")
    with pytest.raises(RuntimeError, match="motor 3 got 400 V"):
        train(from_gymnasium(factory))


def test_what_a_crashed_worker_had_started_ends_too(tmp_path):
    def start_and_crash(env, result):
        (tmp_path / "pid").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid))
        os._exit(3)

    with pytest.raises(RuntimeError, match="exited with status 3"):
        train(from_gymnasium(partial(Counter, start_and_crash), processes=1))
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([orphan], timeout=2)
        assert orphan.status() == psutil.STATUS_ZOMBIE


def test_same_step_resets_that_are_not_declared_are_refused():
    class Undeclared(gymnasium.vector.VectorEnv):
        def __init__(self, inner):
            self.reset, self.step, self.num_envs, self.metadata = inner.reset, inner.step, 1, {}
            self.single_observation_space, self.single_action_space = Counter.observation_space, Counter.action_space

    with pytest.raises(ValueError, match="resets in the same step; say so"):
        train(from_gymnasium(Undeclared(SyncVectorEnv([Counter], autoreset_mode="SameStep"))))


def test_an_empty_mask_stops_training_and_evaluation_before_the_environment_is_stepped():
    env = Counter()
    env.action_masks = lambda: [env.steps < 3] * 2
    masked = from_gymnasium(jaxrl.envs.ObserveActionMask(env))
    with pytest.raises(jaxrl.TrainingError, match="allowed no action at step 4"):
        train(masked)
    with pytest.raises(ValueError, match="allowed no action"):
        jaxrl.evaluate(RandomPolicy(spec=masked.spec), masked)
    assert env.steps == 3


@pytest.mark.parametrize("error", [BrokenPipeError, ValueError])
def test_the_command_shows_where_an_environment_failed(capsys, monkeypatch, error):
    def simulate(env, result):
        raise error("the simulator went away")

    monkeypatch.setitem(gymnasium.registry, "Mine-v0", EnvSpec("Mine-v0", lambda: Counter(simulate)))
    assert main(["train", "dqn", "Mine-v0", "--buffer-size", "10"]) == 1
    assert re.search(rf"(?s)in simulate.*{error.__name__}: the simulator went away", capsys.readouterr().err)

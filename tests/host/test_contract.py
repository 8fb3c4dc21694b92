"""The contract, for the backends that need no extra."""

import contextlib
import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation

import jaxrl
from jaxrl.envs import StackedBox, from_gymnasium
from jaxrl.envs.host import vectorized
from tests import contract
from tests.host.python_envs import Counter, MessyWalk, ReusingWalk, Walk, fail_unpicklably

pytestmark = pytest.mark.xdist_group("contract")


def own_seeds(factory):
    return lambda lane, seeds: contract.Plain(factory(), seeds[lane])


def consecutive_seeds(factory):
    return lambda lane, seeds: contract.Plain(factory(), seeds[0] + lane)


@pytest.mark.parametrize("kind", [Walk, MessyWalk])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda kind: from_gymnasium(kind, num_envs=3), id="factory"),
        pytest.param(lambda kind: from_gymnasium(lambda: kind(), num_envs=3, processes=2), id="subprocesses"),
        pytest.param(lambda kind: from_gymnasium([kind] * 3), id="factories"),
        pytest.param(lambda kind: from_gymnasium([kind() for _ in range(3)]), id="instances"),
    ],
)
def test_tidy_and_untidy_environments_store_the_same(make, kind):
    lanes = contract.check(make(kind), own_seeds(Walk))
    assert {float(step.discounts) for step in lanes[0]} == {0, 0.5}


def test_one_instance():
    contract.check(from_gymnasium(Walk()), own_seeds(Walk))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async"])
def test_vector_environments(kind, mode):
    if kind == "async":
        vector = AsyncVectorEnv([Walk] * 3, autoreset_mode=mode, context="spawn")
    elif kind == "wrapped":
        vector = gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv([Walk] * 3, autoreset_mode=mode, copy=False))
    else:
        vector = SyncVectorEnv([ReusingWalk] * 3, autoreset_mode=mode)
    # On Gymnasium 1.3 this rewrites the metadata of the one above.
    SyncVectorEnv([Walk], autoreset_mode=next(other for other in AutoresetMode if other != mode))
    raw = own_seeds if (kind, mode) == ("sync", AutoresetMode.SAME_STEP) else consecutive_seeds
    try:
        contract.check(from_gymnasium(vector), raw(Walk), fillers=mode == AutoresetMode.NEXT_STEP)
        assert not vector.closed
    finally:
        vector.close()


def test_a_wrapped_vector_environment_keeps_a_final_observation_whose_array_is_reused():
    inner = SyncVectorEnv([ReusingWalk] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    instances = list(inner.envs)
    contract.check(from_gymnasium(VectorWrapper(inner)), consecutive_seeds(Walk))
    assert inner.envs == instances


def test_an_asynchronous_one_that_would_lose_it_is_refused():
    vector = AsyncVectorEnv([ReusingWalk], autoreset_mode=AutoresetMode.SAME_STEP, context="spawn")
    with contextlib.closing(vector), pytest.raises(ValueError, match="reset overwrites the observation"):
        from_gymnasium(vector)


def test_so_is_a_final_observation_that_is_a_view_of_the_next_batch():
    class Overwriting(VectorWrapper):
        def step(self, actions):
            obs, *rest, info = self.env.step(actions)
            return obs, *rest, info | {"final_obs": obs[:]}

    with pytest.raises(ValueError, match="shares memory"):
        contract.record(from_gymnasium(Overwriting(SyncVectorEnv([Counter], autoreset_mode="SameStep"))), 5)


def test_an_asynchronous_ones_error_that_cannot_be_pickled_does_not_hang(monkeypatch):
    monkeypatch.setattr(vectorized, "_SECONDS_FOR_AN_ERROR", 0.2)
    vector = AsyncVectorEnv([functools.partial(Counter, fail_unpicklably)], context="spawn")
    try:
        with pytest.raises(RuntimeError, match="cannot be pickled"):
            contract.record(from_gymnasium(vector), 5)
    finally:
        for process in vector.processes:
            process.kill()
            process.join()
        vector.closed = True


def test_the_reset_step_is_never_stored_or_counted():
    (lane,), history = contract.record(from_gymnasium(lambda: SyncVectorEnv([Counter])), 5)
    assert [(step.obs.item(), step.next_obs.item()) for step in lane] == [(0, 1), (1, 2), (0, 1), (1, 2)]
    assert (history["episodes"], history["episode_length"], history["episode_return"]) == (2, 2, 2)


def test_an_id():
    env = jaxrl.make("Pendulum-v1", backend="gymnasium", num_envs=2, max_episode_steps=6, g=3.0)
    contract.check(env, own_seeds(lambda: gymnasium.make("Pendulum-v1", max_episode_steps=6, g=3.0)))


def test_a_time_limit_for_a_factory():
    env = from_gymnasium(Walk, num_envs=3, max_episode_steps=2)
    contract.check(env, own_seeds(lambda: gymnasium.wrappers.TimeLimit(Walk(), 2)))


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_gymnasiums_frame_stacks_are_stored_once_and_replayed_as_they_were_seen(padding):
    def factory():
        return FrameStackObservation(gymnasium.make("CartPole-v1", max_episode_steps=6), 3, padding_type=padding)

    env = from_gymnasium(factory, num_envs=2)
    assert isinstance(env.observation_space, StackedBox)
    contract.check(env, own_seeds(factory))


def test_a_stack_that_a_later_wrapper_may_change_is_stored_whole():
    stacked = FrameStackObservation(gymnasium.make("CartPole-v1"), 3)
    env = from_gymnasium(gymnasium.wrappers.TransformObservation(stacked, np.cumsum, stacked.observation_space))
    assert not isinstance(env.observation_space, StackedBox)


def test_a_built_in_task():
    env = jaxrl.make("CartPole-v1", num_envs=2, max_episode_steps=13)

    @jax.jit
    def step(key, state, action):
        state, step = env.task.step(key, state, action)
        return state, step.obs, step.reward, step.terminated

    lanes = contract.check_jax(env, env.task.reset, step, limit=13, steps=60)
    assert not np.all([step.discounts for lane in lanes for step in lane])

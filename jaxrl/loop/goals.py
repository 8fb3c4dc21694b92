"""Giving an agent's hindsight replay the environment's `compute_reward` and `compute_terminated`."""

import contextlib
from collections.abc import Callable, Iterator

import gymnasium
import jax
import numpy as np

from jaxrl.agents.common.capabilities import capabilities
from jaxrl.core.record import static
from jaxrl.core.types import ArrayLike, PyTree
from jaxrl.envs.host import instances
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.registry import Env
from jaxrl.replay import Hindsight


class _OfJaxTask(Hindsight):
    """The task is a leaf, so that rewards follow its parameters through sweeps and curricula."""

    task: PyTree

    def _rewards(self, achieved: PyTree, desired: PyTree) -> ArrayLike:
        return jax.vmap(lambda *goals: self.task.compute_reward(*goals, {}))(achieved, desired)

    def _endings(self, achieved: PyTree, desired: PyTree) -> ArrayLike:
        if (function := _method(self.task, "compute_terminated")) is None:
            return super()._endings(achieved, desired)
        return jax.vmap(lambda *goals: function(*goals, {}))(achieved, desired)


class _OfPythonEnv(Hindsight):
    compute_reward: Callable[..., ArrayLike] = static()
    compute_terminated: Callable[..., ArrayLike] | None = static()

    def _rewards(self, achieved: PyTree, desired: PyTree) -> ArrayLike:
        return _on_host(self.compute_reward, np.float32, achieved, desired)

    def _endings(self, achieved: PyTree, desired: PyTree) -> ArrayLike:
        if self.compute_terminated is None:
            return super()._endings(achieved, desired)
        return _on_host(self.compute_terminated, np.bool_, achieved, desired)


def with_task(agent: PyTree, task: object) -> PyTree:
    """The agent for one iteration on this JAX task."""
    if (hindsight := _lacking_reward(agent)) is None:
        return agent
    _reward_of(task)
    return agent.replace(hindsight=_OfJaxTask(share=hindsight.share, task=task))


@contextlib.contextmanager
def with_env(agent: PyTree, env: Env) -> Iterator[PyTree]:
    """The agent for a run from a Python loop. It may need an instance of the environment, which is never stepped."""
    if not isinstance(env, PythonEnv):
        yield with_task(agent, env.task)
    elif (hindsight := _lacking_reward(agent)) is None:
        yield agent
    else:
        with contextlib.ExitStack() as stack:
            instance = next(iter(env._borrowed), None)
            if instance is None and env._factories:
                stack.callback(instances.close, instance := env._factories[0]())
            reward, ending = _reward_of(instance), _method(instance, "compute_terminated")
            bound = _OfPythonEnv(share=hindsight.share, compute_reward=reward, compute_terminated=ending)
            yield agent.replace(hindsight=bound)


def _lacking_reward(agent: object) -> Hindsight | None:
    hindsight = capabilities(agent).hindsight
    return hindsight if type(hindsight) is Hindsight and hindsight.reward is None else None


def _method(env: object, name: str) -> Callable[..., ArrayLike] | None:
    if isinstance(env, gymnasium.Wrapper):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def _reward_of(env: object) -> Callable[..., ArrayLike]:
    if (function := _method(env, "compute_reward")) is None:
        raise ValueError(
            "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), and finds none; add "
            "that method, or pass Hindsight(reward=...)."
        )
    return function


def _on_host(function: Callable[..., ArrayLike], dtype: type[np.generic], *goals: PyTree) -> ArrayLike:
    """Row by row, since not every environment's methods take a batch."""
    leaves, structure = jax.tree.flatten(goals)

    def each(*arrays: ArrayLike) -> np.ndarray:
        rows = zip(*map(np.asarray, arrays), strict=True)
        return np.array([function(*jax.tree.unflatten(structure, row), {}) for row in rows], dtype).ravel()

    return jax.pure_callback(each, jax.ShapeDtypeStruct(leaves[0].shape[:1], dtype), *leaves)

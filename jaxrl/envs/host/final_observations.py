"""Keeping an episode's last step from a vector environment that resets within that step.

Gymnasium's hold on to the final observation without copying it. An environment that reuses one array then overwrites
it with the next episode's first.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import SupportsFloat

import gymnasium
import jax
import numpy as np
from gymnasium.vector import SyncVectorEnv

from jaxrl.core.types import PyTree
from jaxrl.envs.info import snapshot

_PROBE_STEPS = 8


class _CopyFinalObservation(gymnasium.Wrapper):
    def step(self, action: PyTree) -> tuple[PyTree, SupportsFloat, bool, bool, dict[str, object]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


@contextlib.contextmanager
def copied(vector: SyncVectorEnv) -> Iterator[None]:
    """Within the block, each instance hands over a copy."""
    own, vector.envs = vector.envs, [_CopyFinalObservation(env) for env in vector.envs]
    try:
        yield
    finally:
        vector.envs = own


def check_survives_reset(factory: Callable[[], gymnasium.Env]) -> None:
    """For instances in Gymnasium's subprocesses, which are out of reach: try a few steps and a reset on a new one."""
    with contextlib.closing(factory()) as env:
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        latest = env.reset(seed=0)
        with contextlib.suppress(Exception):  # It may refuse a random action.
            for _ in range(_PROBE_STEPS):
                obs, _, terminated, truncated, info = env.step(actions.sample())
                latest = obs, info
                if terminated or truncated:
                    break
        before = snapshot(latest)
        env.reset(seed=1)
        try:
            np.testing.assert_equal(snapshot(latest), before)
        except AssertionError:
            raise ValueError(
                "the environment's reset overwrites the observation or the info that its last step returned, so an "
                "AsyncVectorEnv in same-step mode loses them. Return copies, use the next-step mode, or pass "
                "from_gymnasium a factory of one environment, with processes=."
            ) from None


def check_not_overwritten(finals: PyTree, obs: PyTree) -> None:
    """Refuse final observations that are views of the batch into which the new episodes' were written."""
    each = finals.tolist() if isinstance(finals, np.ndarray) and finals.dtype == object else finals
    old, new = ([x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray)] for tree in (each, obs))
    if any(np.shares_memory(a, b) for a, b in itertools.product(old, new)):
        raise ValueError(
            "the vector environment's info['final_obs'] shares memory with the observations that follow the reset, "
            "so the real final observation is lost; copy it before resetting."
        )

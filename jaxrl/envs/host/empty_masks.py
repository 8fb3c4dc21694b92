"""A Python environment whose action mask may allow nothing."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxrl import spaces
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.host.pool import Leaves, Outcome, Pool
from jaxrl.spaces import Spec, masks


def allowing(env: PythonEnv) -> PythonEnv:
    """`env`, observing a mask that allows nothing as allowing everything."""
    masks.check_present(env.spec)

    @contextlib.contextmanager
    def opener(size: int, seed: int, first: int) -> Iterator[Pool]:
        with env._opener(size, seed, first) as pool:
            yield _Refilling(pool, env.spec)

    return dataclasses.replace(env, _opener=opener)


class _Refilling:
    def __init__(self, pool: Pool, spec: Spec) -> None:
        self._pool, self._spec, self.size, self.render = pool, spec, pool.size, pool.render
        self.watch, self.set_attributes, self.instances = pool.watch, pool.set_attributes, pool.instances
        self._structure = spaces.innermost(spec.observation_space)[1]

    def reset(self, seeds: list[int]) -> Leaves:
        return self._refilled(self._pool.reset(seeds))

    def step(self, actions: Leaves) -> Outcome:
        outcome = self._pool.step(actions)
        obs = self._refilled(outcome.obs)
        next_obs = obs if outcome.next_obs is outcome.obs else self._refilled(outcome.next_obs)
        return dataclasses.replace(outcome, obs=obs, next_obs=next_obs)

    def _refilled(self, leaves: Leaves) -> Leaves:
        return jax.tree.leaves(masks.refilled(self._spec, self._structure.unflatten(leaves)))

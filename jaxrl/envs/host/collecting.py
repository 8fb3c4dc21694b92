"""Collecting a rollout from Python environments."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl.core.protocols import Decision, Policy
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.host.episodes import HostEpisodes


class BadAction(Exception):
    """An action was not finite, so the environment was not given it.

    Attributes:
        time: How many steps the actor had taken.
    """

    def __init__(self, time: int) -> None:
        super().__init__("the policy's action is NaN or infinite.")
        self.time = time


class Actor:
    """A policy with its memory, for a Python loop. It is flattened once, as doing so takes longer than acting."""

    def __init__(self, key: Key, policy: Policy, memory: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten((key, policy))
        self._time, self.memory = 0, memory

    def act(self, episodes: HostEpisodes) -> Decision:
        """The decision, with its action in NumPy."""
        seen = episodes.obs, episodes.first, episodes.last_rewards
        action, self.memory, extras = _act(self._structure, self._leaves, self._time, self.memory, *seen)
        action = jax.tree.map(np.asarray, action)
        if not all(leaf.dtype.kind != "f" or np.isfinite(leaf).all() for leaf in jax.tree.leaves(action)):
            raise BadAction(self._time)
        self._time += 1
        return Decision(action=action, memory=self.memory, extras=extras)


@functools.partial(jax.jit, static_argnums=0)
def _act(
    structure: Any, leaves: list[Array], time: int, memory: PyTree, obs: PyTree, first: Array, last_reward: Array
) -> tuple[PyTree, PyTree, PyTree]:
    key, policy = structure.unflatten(leaves)
    decision = policy.act(jax.random.fold_in(key, time), memory, obs, first=first, last_reward=last_reward)
    return decision.action, decision.memory, decision.extras


def collect(episodes: HostEpisodes, actor: Actor, length: int) -> tuple[Rollout, np.ndarray]:
    """Take `length` steps in every instance.

    Returns:
        The rollout, and the number of episodes that ended with their mean return and length: NaN if there were none.
    """
    rows, finished = [], []
    for _ in range(length):
        row = {"obs": episodes.obs, "first": episodes.first, "last_rewards": episodes.last_rewards}
        row["memory"], decision = actor.memory, actor.act(episodes)
        outcome = episodes.step(decision.action)
        row |= {"actions": decision.action, "extras": decision.extras, "next_obs": episodes.tree(outcome.next_obs)}
        rows.append(row | {name: getattr(outcome, name) for name in ("rewards", "terminated", "truncated", "valid")})
        finished += [(episodes.returns[index], episodes.lengths[index]) for index in episodes.finished.nonzero()[0]]
    rollout = Rollout(**jax.tree.map(lambda *steps: np.array(steps), *rows))
    return rollout, np.array([len(finished), *(np.mean(finished, axis=0) if finished else [np.nan] * 2)], np.float32)

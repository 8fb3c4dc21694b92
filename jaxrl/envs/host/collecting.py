"""Collecting a rollout from Python environments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import value_checks
from jaxrl.core.protocols import Policy
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import info
from jaxrl.envs.host import transfer
from jaxrl.envs.host.episodes import HostEpisodes

_COLUMNS = ("obs", "first", "last_rewards", "next_obs", "rewards", "member_rewards", "terminated", "truncated", "valid")


class Actor:
    """A policy with its memory, for a Python loop. It is flattened once, as doing so takes longer than acting.

    With `keeps`, it notes each step's action, extras and memory, for `kept`.
    """

    def __init__(self, key: Key, policy: Policy, memory: PyTree, spec: Spec, *, keeps: bool = False) -> None:
        self._leaves, structure = jax.tree.flatten(policy)
        self._act = _compiled(structure, spec, keeps)
        self.time, self.memory, self._key, self._keeps = 0, memory, np.asarray(jax.random.key_data(key)), keeps
        self._parcels: list[dict[str, np.ndarray]] = []

    def act(self, episodes: HostEpisodes, counted: np.ndarray | bool = True) -> PyTree:
        """The action, in NumPy. `InvalidValueError` keeps a bad one from the environment."""
        # Keys that count up are as independent as seeds that do, and they cost no hash.
        given = self._key + self.time, self.memory, episodes.obs, episodes.first, episodes.last_rewards
        parcel, self.memory, form = self._act(self._leaves, *given)
        parcel, self._layout = {group: np.asarray(array) for group, array in parcel.items()}, form.layout
        raised, *action = form.layout.leaves(parcel, 1 + form.action.num_leaves)
        if np.count_nonzero(raised) and len(places := raised[(raised > 0) & episodes.is_live & counted]):
            raise value_checks.InvalidValueError(value_checks.names_of_decisions(episodes.spec)[places.min() - 1])
        self.time += 1
        if self._keeps:
            self._parcels.append(parcel)
        return form.action.unflatten(action)

    def kept(self) -> dict[str, PyTree]:
        """`[T, B, ...]` fields of a rollout."""
        stacked = {group: np.array([parcel[group] for parcel in self._parcels]) for group in self._parcels[0]}
        _, actions, rest = self._layout.tree(stacked)
        return {"actions": actions} | rest


@jax.tree_util.register_static
class _Form:
    """What tracing found out. As a static result, it comes back from the compiled call for nothing."""

    def __init__(self, answer: tuple[Array, PyTree, PyTree]) -> None:
        self.layout, self.action = transfer.Layout(answer), jax.tree.structure(answer[1])


@functools.lru_cache(maxsize=64)
def _compiled(structure: Any, spec: Spec, keeps: bool) -> Any:
    """As static arguments, these would be compared at every step."""
    return jax.jit(functools.partial(_act, structure, spec, keeps))


def _act(structure: Any, spec: Spec, keeps: bool, leaves: list[Array], key: Array, memory: PyTree, *seen: Any) -> Any:
    """An argument that the policy does not use is never transferred."""
    policy, (obs, first, last_reward) = structure.unflatten(leaves), seen
    decision = policy.act(jax.random.wrap_key_data(key), memory, obs, first=first, last_reward=last_reward)
    flags = [flag for _, flag in value_checks.of_decisions(spec, obs, decision.action)]
    raised = jnp.zeros(first.shape, jnp.int32)  # For each instance, 1 + the place of its first flag.
    for place, flag in reversed(list(enumerate(flags, 1))):
        raised = jnp.where(flag, place, raised)
    rest = {"memory": memory, "extras": decision.extras} if keeps else {}
    answer = jax.tree.map(jnp.asarray, (raised, decision.action, rest))
    return transfer.packed(answer), decision.memory, _Form(answer)


def collect(
    episodes: HostEpisodes, actor: Actor, length: int, before_step: Callable[[], None] = lambda: None
) -> tuple[Rollout, np.ndarray, info.Values]:
    """Take `length` steps in every instance, with a new actor that `keeps`.

    Returns:
        The rollout; the number of episodes that ended with their mean return and length, 0 if there were none; and
        the totals of what `info` held at their ends.
    """
    rows, finished, finals = [], [], []
    for _ in range(length):
        before_step()
        before = episodes.obs, episodes.first, episodes.last_rewards
        after = episodes.step(actor.act(episodes))
        flags = after.terminated, after.truncated, after.valid
        rows.append((*before, episodes.tree(after.next_obs), after.rewards, after.member_rewards, *flags))
        for index in episodes.finished.nonzero()[0]:
            finished.append((episodes.returns[index], episodes.lengths[index]))
            finals.append(after.infos.get(int(index), {}))
    columns = jax.tree.map(lambda *steps: np.array(steps), *rows)
    rollout = Rollout(**dict(zip(_COLUMNS, columns, strict=True)), **actor.kept())
    ended = np.array([len(finished), *(np.mean(finished, axis=0) if finished else [0, 0])], np.float32)
    return rollout, ended, info.totals_of_numbers(finals, episodes.info_keys)

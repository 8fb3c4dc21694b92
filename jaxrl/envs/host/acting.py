"""A policy in a Python loop: in NumPy where that is quicker, and else by one jitted call a step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl.accel import compiler_options
from jaxrl.accel.in_numpy import stages
from jaxrl.accel.in_numpy.stages import Leaves, Program, Stages
from jaxrl.arrays import concatenate
from jaxrl.core.rollout import drop_start_only
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.host import transfer
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import Policy
from jaxrl.kernels.threefry import with_native_draws
from jaxrl.spaces import Spec

LONG_ROLLOUT = 8  # From here on it pays to prepare a rollout in calls of its own.
_DRAWN_AHEAD = 256  # Steps, when their number is not known.

# The memory, the observations, `first` and the last rewards.
_Seen: TypeAlias = tuple[PyTree, PyTree, Array, Array]
# For each instance, 1 + the place of the first flag that it raises; the action; and the new memory.
_Answer: TypeAlias = tuple[Array, PyTree, PyTree]


class Actor:
    """A policy with its memory."""

    time: int = 0
    memory: PyTree

    def act(self, episodes: HostEpisodes, counted: np.ndarray | bool = True) -> PyTree:
        """The action, in NumPy. `InvalidValueError` keeps a bad one from the environment."""
        raised, action, self.memory = self._answer((self.memory, episodes.obs, episodes.first, episodes.last_rewards))
        if np.count_nonzero(raised) and len(places := raised[(raised > 0) & episodes.is_live & counted]):
            raise value_checks.InvalidValueError(value_checks.names_of_decisions(episodes.spec)[places.min() - 1])
        self.time += 1
        return action

    def kept(self) -> dict[str, PyTree]:
        """A rollout's `[T, B, ...]` actions, extras and memory, without its `StartOnly` parts."""
        raise NotImplementedError

    def _answer(self, seen: PyTree) -> PyTree:
        raise NotImplementedError


def actor_for(key: Key, policy: Policy, memory: PyTree, episodes: HostEpisodes, *, rollout_length: int = 0) -> Actor:
    """For one rollout, which it keeps; or with no length, for any number of steps. Reset the episodes first."""
    leaves, structure = jax.tree.flatten(policy)
    traced, words = _traced(structure, episodes.spec, rollout_length > 0), np.asarray(jax.random.key_data(key))
    steps, seen = rollout_length or _DRAWN_AHEAD, (memory, episodes.obs, episodes.first, episodes.last_rewards)

    def keys_from(time: int) -> np.ndarray:
        return words + np.arange(time, time + steps, dtype=words.dtype)[:, None]

    def prepare(time: int) -> tuple[Stages | None, Leaves, Leaves]:
        return jax.device_get(traced.prepare(leaves, keys_from(time), seen))

    staged, fixed, drawn = prepare(0) if steps >= LONG_ROLLOUT and stages.is_allowed() else (None, [], [])
    if staged is None or staged.program is None:
        return _JittedActor(traced, leaves, words, memory)
    given = staged.program, staged.now, fixed, drawn, jax.device_get(memory)
    if rollout_length:
        return NumpyActor(*given, finish=functools.partial(traced.finish, staged, leaves, keys_from(0)))
    return NumpyActor(*given, redraw=lambda time: prepare(time)[2])


@dataclasses.dataclass
class NumpyActor(Actor):
    """Runs the traced policy's `Program`.

    Attributes:
        redraw: From a time, the draws for the steps that begin then. With it, nothing is logged.
        finish: From the program's notes, the extras and the memory of a rollout.
        log: For each step, the action's leaves and then the notes.
    """

    program: Program
    answer: PyTreeDef
    fixed: Leaves
    drawn: Leaves
    memory: PyTree
    redraw: Callable[[int], Leaves] | None = None
    finish: Callable[[Leaves], dict[str, PyTree]] | None = None
    log: list[Leaves] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._action = self.answer.children()[1]

    def share(self, rows: slice, size: int) -> tuple[Program, PyTreeDef, Leaves, Leaves, PyTree]:
        """The arguments of an actor for some of the instances, which can be pickled."""
        memory = jax.tree.map(lambda x: x[rows], self.memory)
        return self.program.on_rows(rows, size), self.answer, self.fixed, self.drawn, memory

    def columns(self) -> Leaves:
        """The log, as [T, B, ...] arrays."""
        return [np.array(column) for column in zip(*self.log, strict=True)]

    def kept(self, columns: Leaves | None = None) -> dict[str, PyTree]:
        assert self.finish is not None
        columns, count = columns or self.columns(), self._action.num_leaves
        return {"actions": self._action.unflatten(columns[:count])} | jax.device_get(self.finish(columns[count:]))

    def _answer(self, seen: PyTree) -> PyTree:
        row = self.time % _DRAWN_AHEAD if self.redraw else self.time
        if self.redraw and self.drawn and self.time and not row:
            self.drawn = self.redraw(self.time)
        results, notes = self.program(self.fixed + [each[row] for each in self.drawn], jax.tree.leaves(seen))
        if not self.redraw:
            self.log.append(results[1 : 1 + self._action.num_leaves] + notes)
        return self.answer.unflatten(results)


class _JittedActor(Actor):
    def __init__(self, traced: "_Traced", leaves: list[Array], words: np.ndarray, memory: PyTree) -> None:
        self._traced, self._leaves, self._words, self.memory = traced, leaves, words, memory
        self._parcels: list[dict[str, np.ndarray]] = []

    def kept(self) -> dict[str, PyTree]:
        stacked = {group: np.array([parcel[group] for parcel in self._parcels]) for group in self._parcels[0]}
        _, actions, rest = self._layout.tree(stacked)
        return {"actions": actions} | rest

    def _answer(self, seen: PyTree) -> PyTree:
        parcel, memory, form = self._traced.act(self._leaves, self._words + self.time, seen)
        parcel, self._layout = {group: np.asarray(array) for group, array in parcel.items()}, form.layout
        if self._traced.keeps:
            self._parcels.append(parcel)
        raised, *action = form.layout.leaves(parcel, 1 + form.action.num_leaves)
        return raised, form.action.unflatten(action), memory


@jax.tree_util.register_static
class _Form:
    """What tracing found out. As a static result, it comes back from the compiled call for nothing."""

    def __init__(self, answer: tuple[Array, PyTree, PyTree]) -> None:
        self.layout, self.action = transfer.Layout(answer), jax.tree.structure(answer[1])


class _Traced:
    """The jitted functions of one kind of policy. They take its leaves, as flattening it takes longer than acting.

    They take keys as their words, which count up: those are as independent as seeds that do, and they cost no hash. An
    argument that the policy does not use is never transferred.
    """

    def __init__(self, structure: PyTreeDef, spec: Spec, keeps: bool) -> None:
        self._structure, self._spec, self.keeps = structure, spec, keeps
        options = compiler_options.supported(compiler_options.FOR_FAST_COMPILE)
        self.act, self.prepare = jax.jit(self._act), jax.jit(with_native_draws(self._prepare), compiler_options=options)
        self.finish = jax.jit(lambda staged, *given: staged.afterwards(*given))

    def _decide(self, leaves: list[Array], words: Array, seen: _Seen) -> tuple[_Answer, dict[str, PyTree]]:
        policy, (memory, obs, first, last_reward) = self._structure.unflatten(leaves), seen
        decision = policy.act(jax.random.wrap_key_data(words), memory, obs, first=first, last_reward=last_reward)
        flags = [flag for _, flag in value_checks.of_decisions(self._spec, obs, decision.action)]
        raised = concatenate([flag[:, None] for flag in (jnp.zeros(first.shape, bool), *flags)], 1).argmax(1)
        rest = {"memory": drop_start_only(memory), "extras": decision.extras} if self.keeps else {}
        return jax.tree.map(jnp.asarray, ((raised, decision.action, decision.memory), rest))

    def _act(self, leaves: list[Array], words: Array, seen: _Seen) -> tuple[dict[str, Array], PyTree, _Form]:
        (raised, action, memory), rest = self._decide(leaves, words, seen)
        return transfer.packed((raised, action, rest)), memory, _Form((raised, action, rest))

    def _prepare(self, leaves: list[Array], words: Array, seen: _Seen) -> tuple[Stages | None, PyTree, PyTree]:
        staged = Stages(self._decide, leaves, words[0], seen)
        before, after = (jax.tree.map(lambda x: f"{x.dtype}{x.shape}", each) for each in (seen[0], staged.types[2]))
        if jax.tree.flatten(before) != jax.tree.flatten(after):  # The next step would be another program.
            return None, [], []
        return staged, *staged.ahead(leaves, words)


_traced = functools.lru_cache(maxsize=64)(_Traced)

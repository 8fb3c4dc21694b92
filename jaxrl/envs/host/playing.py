"""The steps of a rollout on Python environments. With a policy in NumPy they need no JAX, so a worker can take them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.accel.in_numpy.program import Program
from jaxrl.core.plain_types import PyTree
from jaxrl.envs import info
from jaxrl.envs.host.pool import Leaves, Outcome, Pool
from jaxrl.envs.host.running import Form, Running
from jaxrl.interfaces.invalid_values import InvalidValueError

_BEFORE = ("obs", "first", "last_rewards")
COLUMNS = (*_BEFORE, "next_obs", "info", "rewards", "member_rewards", "terminated", "truncated", "valid")


def check_decisions(raised: np.ndarray, names: list[str], episodes: Running, counted: np.ndarray | bool) -> None:
    """`raised` has, for each instance, 1 + the place in `names` of the first flag that it raises."""
    if np.count_nonzero(raised) and len(places := raised[(raised > 0) & episodes.is_live & counted]):
        raise InvalidValueError(names[places.min() - 1])


@dataclasses.dataclass(kw_only=True)
class NumpyPolicy:
    """Runs a traced policy's `Program`, whose results are the raised flags, the action's leaves and the memory's.

    Attributes:
        redraw: From a time, the draws for as many steps again, which begin then. With it, nothing is logged.
        log: For each step, the action's leaves and then the notes.
    """

    program: Program
    fixed: Leaves
    drawn: Leaves
    flag_names: list[str]
    memory_leaves: Leaves
    redraw: Callable[[int], Leaves] | None = None
    log: list[Leaves] = dataclasses.field(default_factory=list)
    time: int = 0

    def decide(self, episodes: Running, counted: np.ndarray | bool = True) -> Leaves:
        row = self.time % len(self.drawn[0]) if self.drawn else None
        if self.redraw and self.time and row == 0:
            self.drawn = self.redraw(self.time)
        seen = [*self.memory_leaves, *episodes.obs_leaves, episodes.first, episodes.last_rewards]
        results, notes = self.program(self.fixed + [each[row] for each in self.drawn], seen)
        check_decisions(results[0], self.flag_names, episodes, counted)
        end = len(results) - len(self.memory_leaves)
        action, self.memory_leaves = results[1:end], results[end:]
        if not self.redraw:
            self.log.append(action + notes)
        self.time += 1
        return action

    def on_rows(self, rows: slice, size: int) -> "NumpyPolicy":
        """The same for some of the instances, before its first step. It can be pickled."""
        program, memory = self.program.on_rows(rows, size), [leaf[rows] for leaf in self.memory_leaves]
        return NumpyPolicy(
            program=program, fixed=self.fixed, drawn=self.drawn, flag_names=self.flag_names, memory_leaves=memory
        )

    def columns(self) -> Leaves:
        """The log, as [T, B, ...] arrays."""
        return [np.array(column) for column in zip(*self.log, strict=True)]


class Ending(NamedTuple):
    time: int
    total_reward: float
    length: int
    info: dict[str, float]


def play(
    episodes: Running, decide: Callable[[Running], Leaves], length: int, check_time: Callable[[], None]
) -> tuple[list[PyTree], list[Ending]]:
    """The `COLUMNS` as [T, B, ...] arrays, with observations as lists of leaves; and the episodes that ended."""
    rows, endings = [], []
    for time in range(length):
        check_time()
        before = episodes.obs_leaves, episodes.first, episodes.last_rewards
        after = episodes.step_leaves(decide(episodes))
        outcome = after.rewards, after.member_rewards, after.terminated, after.truncated, after.valid
        rows.append((*before, after.next_obs, _info(after, episodes.info_keys), *outcome))
        for i in episodes.finished.nonzero()[0]:
            endings.append(Ending(time, episodes.returns[i], episodes.lengths[i], after.infos.get(int(i), {})))
    return [*map(_stack, COLUMNS, zip(*rows, strict=True))], endings


def _stack(name: str, steps: Sequence[PyTree]) -> PyTree:
    """`np.array` for each array within lists and dicts."""
    if len({step is None for step in steps}) > 1:
        raise ValueError(f"the environment gave {name} in only some steps; give them in all, or in none.")
    if isinstance(first := steps[0], dict):
        return {key: _stack(name, [step[key] for step in steps]) for key in first}
    if isinstance(first, list):
        return [_stack(name, column) for column in zip(*steps, strict=True)]
    return None if first is None else np.array(steps)


def _info(outcome: Outcome, keys: tuple[str, ...]) -> dict[str, PyTree] | None:
    """For `Rollout.info`: NaN where a step lacks a key, and 0 on padding steps."""
    if not keys and outcome.whole_infos is None:
        return None
    found = info.stacked(outcome.infos, keys, len(outcome.valid))
    chosen = info.nested({key: np.where(outcome.valid, found[key], 0).astype(np.float32) for key in keys})
    return chosen if outcome.whole_infos is None else chosen | {info.WHOLE: outcome.whole_infos}


@dataclasses.dataclass
class Share:
    """A worker's part of a rollout, up to `time`. `columns` are [T, B, ...], and `state` is [B, ...]."""

    time: int
    error: InvalidValueError | None = None
    columns: PyTree = None
    state: PyTree = None
    endings: list[Ending] = dataclasses.field(default_factory=list)


def play_share(
    pool: Pool, form: Form, info_keys: tuple[str, ...], state: PyTree, policy: NumpyPolicy, length: int
) -> Share:
    episodes = Running(pool, form, info_keys)
    episodes.state = state
    try:
        columns, endings = play(episodes, policy.decide, length, lambda: None)
    except InvalidValueError as error:
        return Share(policy.time, error)
    return Share(length, None, (columns, policy.columns()), (episodes.state, policy.memory_leaves), endings)

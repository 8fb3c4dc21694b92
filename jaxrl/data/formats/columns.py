"""The column reader: from columns with a row for each step to episodes. A format only has to find its columns."""

import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxrl.core import validate
from jaxrl.core.steps import Steps, as_arrays, as_flags
from jaxrl.core.types import PyTree
from jaxrl.data.episodes import Episode, check_finite, follows, joined, rows, run_ends
from jaxrl.data.formats.reading import Arrays, Options, fitting
from jaxrl.data.formats.time_limits import time_limit

# What libraries call each column. "dones" is one flag for both kinds of end.
NAMES = {
    "obs": ("obs", "observations", "observation"),
    "actions": ("actions", "action", "acts"),
    "next_obs": ("new_obs", "next_obs", "next_observations", "next_observation"),
    "rewards": ("rewards", "reward", "rews"),
    "terminated": ("terminateds", "terminated", "terminations", "terminals", "terminal"),
    "truncated": ("truncateds", "truncated", "truncations", "timeouts", "timeout"),
    "dones": ("dones", "done"),
}
STEP_COLUMNS = frozenset(name for known in NAMES.values() for name in known)
_BOUNDARIES = {"ends": ("episode_terminals",), "starts": ("episode_starts",)}
NESTED = ("obs", "actions", "next_obs")
FLAGS = ("terminated", "truncated", "dones")
# Beside observations, states are the simulator's, which the policy did not see.
_STATES = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}


def find_names(present: Collection[str]) -> dict[str, str]:
    """For each of our columns that a file has, its name there."""
    known = NAMES | _BOUNDARIES | ({} if any(name in present for name in NAMES["obs"]) else _STATES)
    return {ours: name for ours, names in known.items() for name in reversed(names) if name in present}


def columns_of(table: Mapping[str, object], *, needs_flags: bool = True) -> dict[str, PyTree]:
    """The table's columns of steps under our names, checked. Errors use the table's names."""
    found, columns, size = find_names(table), {}, None
    for ours in ("obs", "actions"):
        if ours not in found:
            raise ValueError(f"column {NAMES[ours][0]!r} is missing; there are {sorted(table)[:20]}.")
    for ours, name in found.items():
        label = f"column {name!r}"
        column = as_arrays(label, table[name])
        (length,) = validate.leading_axes(label, column)
        if length != (size := length if size is None else size):
            raise ValueError(f"{label} has {length} rows, but column {found['obs']!r} has {size}.")
        if ours not in NESTED:
            if not isinstance(column, np.ndarray) or column.shape not in ((length,), (length, 1)):
                raise ValueError(f"{label} must have one number in each row.")
            column = column.ravel() if ours == "rewards" else as_flags(label, column.ravel())
        check_finite(label, column)
        columns[ours] = column
    if needs_flags and not columns.keys() & {*FLAGS, *_BOUNDARIES}:
        raise ValueError(
            "column 'terminateds', 'terminals' or 'dones' is missing, so episodes cannot be told apart; "
            f"there are {sorted(table)[:20]}."
        )
    return columns


def settle_flags(columns: dict[str, PyTree]) -> bool:
    """Leave both "terminated" and "truncated", and no "dones". Says whether the former may hide time limits."""
    given = {name: columns.pop(name) for name in ("terminated", "truncated", "dones") if name in columns}
    never = np.zeros_like(next(iter(given.values())))
    dones = given.get("dones", never)
    columns["terminated"] = given.get("terminated", dones & ~given.get("truncated", never))
    columns["truncated"] = given.get("truncated", never) | (dones & ~columns["terminated"])
    return len(given) == 1 and "truncated" not in given


def read_episodes(
    table: Mapping[str, object],
    options: Options,
    source: object,
    *,
    info: Arrays | None = None,
    ends: np.ndarray | None = None,
) -> list[Episode]:
    """The episodes of a file's columns. `ends` flags each episode's last row, where the file's layout shows it."""
    columns = columns_of(table, needs_flags=ends is None)
    (size,), has_successors = validate.leading_axes("obs", columns["obs"]), "next_obs" in columns
    if not size:
        return []
    if "starts" in columns:  # Stable Baselines, whose last episode is complete.
        columns["ends"] = np.append(columns.pop("starts")[1:], True)
    marked = columns.pop("ends", None)
    if not columns.keys() & FLAGS:
        columns |= {"truncated": ends} if marked is None else {"dones": marked}
    is_vague = settle_flags(columns)
    if marked is not None:
        ends = marked if ends is None else ends | marked
        # d3rlpy copies `terminals` unless it is given the ends, so only a difference shows that both kinds are told.
        is_vague &= "episode_terminals" not in table or not (marked & ~columns["terminated"]).any()

    steps = steps_of(columns | {"info": fitting(info, (size,))})
    stops = run_ends(steps, False if ends is None else ends[:-1])
    if ends is None:
        _warn_of_short_episodes(steps, stops, has_successors, source)
    if is_vague:
        shows_resets = has_successors or ends is not None
        limit = time_limit(np.diff(stops, prepend=0), steps.terminated[stops - 1], options, shows_resets=shows_resets)
        if limit is not None:
            stops = np.concatenate([[*range(a + limit, b, limit), b] for a, b in itertools.pairwise([0, *stops])])
            at_limit = stops[np.diff(stops, prepend=0) == limit] - 1
            steps.terminated[at_limit], steps.truncated[at_limit] = False, True
    return list(cut_episodes(steps, stops, has_successors=has_successors))


def steps_of(columns: Mapping[str, Arrays | None]) -> Steps:
    """Without successors, the next row stands in for one. `cut_episodes` drops it where that crosses an end."""
    if "next_obs" in columns:
        return Steps(**columns)
    return Steps(**columns, next_obs=joined([rows(columns["obs"], part) for part in (slice(1, None), slice(-1, None))]))


def cut_episodes(steps: Steps, stops: np.ndarray, *, has_successors: bool) -> Iterator[Episode]:
    """With no successors, a last row is only the final observation, unless it terminates and so needs none."""
    for start, stop in itertools.pairwise([0, *stops.tolist()]):
        last = slice(stop - 1, stop)
        terminated, truncated = steps.terminated[stop - 1], steps.truncated[stop - 1]
        taken = slice(start, stop if has_successors or terminated else stop - 1)
        if taken.stop > start:
            yield Episode(
                obs=joined([rows(steps.obs, taken), rows(steps.next_obs if has_successors else steps.obs, last)]),
                **{name: rows(getattr(steps, name), taken) for name in ("actions", "rewards", "info")},
                terminated=terminated,
                truncated=truncated,
            )


def _warn_of_short_episodes(steps: Steps, stops: np.ndarray, has_successors: bool, source: object) -> None:
    if np.count_nonzero(~(steps.terminated | steps.truncated)[stops - 1]) > max(len(steps) / 2, 1):
        warnings.warn(f"in {source}, most steps do not follow the one before, so each is an episode.", stacklevel=6)
    # D4RL's AntMaze flags every step at the goal, though nothing is reset.
    goes_on = follows(rows(steps.next_obs, slice(-1)), rows(steps.obs, slice(1, None)))
    repeated = steps.terminated[:-1] & steps.terminated[1:] & goes_on & ~steps.truncated[:-1]
    is_bandit = steps.terminated.all() and not has_successors
    if repeated.any() and not is_bandit:
        warnings.warn(
            f"{source} has runs of terminal flags, the first at row {repeated.argmax()}, which make {repeated.sum():,} "
            "episodes of one step. If the flags mark a goal and not a reset, keep only the first of each run.",
            stacklevel=6,
        )

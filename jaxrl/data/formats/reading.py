"""What the readers share: errors that name their place, a limit on sizes, and columns of steps."""

import contextlib
import dataclasses
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.core import checks
from jaxrl.core.steps import Steps, as_arrays, as_flags
from jaxrl.core.types import PyTree
from jaxrl.data.episodes import Episode, check_finite, episode_of, follows, rows, runs_in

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
_TUPLE = "_index_"
_SHARE_OF_ONE_COLUMN = 16
_FAULTS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    OSError,
    EOFError,
    RuntimeError,
    MemoryError,
)


class DataError(ValueError):
    """A file cannot be read as episodes."""


@contextlib.contextmanager
def blamed(*place: object) -> Iterator[None]:
    """Whatever goes wrong in here is the file's fault, and says where."""
    try:
        yield
    except DataError:
        raise
    except (*_FAULTS, zipfile.BadZipFile, zlib.error) as error:
        problem = f"{error} is missing." if type(error) is KeyError else str(error) or repr(error)
        raise DataError(f"{', '.join(map(str, place))}: {problem}") from None


@dataclasses.dataclass(kw_only=True)
class Options:
    """`load`'s arguments, and the bytes that it has read."""

    limit: int | None
    policy_id: str | None
    max_bytes: int
    spent: int = 0

    @property
    def max_column_bytes(self) -> int:
        return self.max_bytes // _SHARE_OF_ONE_COLUMN

    def spend(self, size: int) -> None:
        """Call this before making room for `size` bytes."""
        self.spent += int(size)
        if self.spent > self.max_bytes:
            raise ValueError(f"the data expand beyond max_bytes, {self.max_bytes:,}; raise it if you trust them.")


def columns_of(table: Mapping[str, Any]) -> dict[str, PyTree]:
    """The table's columns of steps under our names, checked. Errors use the table's names."""
    found = {ours: next((name for name in known if name in table), None) for ours, known in NAMES.items()}
    columns, size = {}, None
    for ours, name in found.items():
        if name is None:
            if ours in ("obs", "actions"):
                raise ValueError(f"column {NAMES[ours][0]!r} is missing; there are {sorted(table)[:20]}.")
            continue
        label = f"column {name!r}"
        column = as_arrays(label, table[name])
        (length,) = checks.leading_axes(label, column)
        if length != (size := length if size is None else size):
            raise ValueError(f"{label} has {length} rows, but column {found['obs']!r} has {size}.")
        if ours not in ("obs", "actions", "next_obs"):
            if not isinstance(column, np.ndarray) or column.shape not in ((length,), (length, 1)):
                raise ValueError(f"{label} must have one number in each row.")
            column = column.ravel() if ours == "rewards" else as_flags(label, column.ravel())
        check_finite(label, column)
        columns[ours] = column
    if not columns.keys() & {"terminated", "truncated", "dones"}:
        raise ValueError("column 'terminateds', 'terminals' or 'dones' is missing, so episodes cannot be told apart.")
    return columns


def flat_episodes(
    table: Mapping[str, Any], info: PyTree, options: Options, source: object, *, marks_every_end: bool = False
) -> list[Episode]:
    """From columns with a row for each step, as D4RL has them. `marks_every_end` says that time limits are flagged."""
    columns = columns_of(table)
    has_successors, is_vague = "next_obs" in columns, settle_flags(columns)
    size = len(columns["terminated"])
    columns.setdefault("next_obs", rows(columns["obs"], np.minimum(np.arange(size) + 1, size - 1)))
    runs = runs_in(Steps(**columns, info=fitting(info, (size,))))
    if sum(not (run.terminated[-1] or run.truncated[-1]) for run in runs) > max(size / 2, 1):
        warnings.warn(f"in {source}, most steps do not follow the one before, so each is an episode.", stacklevel=5)
    if not marks_every_end:
        _warn_of_terminal_runs(columns, has_successors, source)

    episodes, shows_resets = [], has_successors or marks_every_end
    for run in runs:
        if is_vague and shows_resets:
            check_limit(len(run), options)
        # With no successors, a reset at the time limit leaves no trace.
        most = options.limit if is_vague and options.limit else len(run)
        for start in range(0, len(run), most):
            piece = run[start : start + most]
            piece = as_truncated(piece) if is_vague and len(piece) == options.limit else piece
            if not has_successors and piece.terminated[-1]:
                piece = piece.replace(next_obs=rows(piece.obs, np.minimum(np.arange(len(piece)) + 1, len(piece) - 1)))
            elif not has_successors:  # The last observation can only be the successor of the step before.
                piece = piece[:-1]
            episodes += [episode_of(piece)] if len(piece) else []
    if is_vague and not shows_resets and options.limit is None:
        raise DataError(
            f"{source} has no timeouts and no next_observations, so episodes that met a time limit would be joined to "
            f"the next; pass max_episode_steps=, or {size + 1} if the task has no limit."
        )
    if is_vague:
        check_endings(episodes, options, source)
    return episodes


def _warn_of_terminal_runs(columns: dict[str, PyTree], has_successors: bool, source: object) -> None:
    """D4RL's AntMaze flags every step at the goal, though nothing is reset."""
    terminated = columns["terminated"]
    goes_on = follows(rows(columns["next_obs"], slice(-1)), rows(columns["obs"], slice(1, None)))
    repeated = terminated[:-1] & terminated[1:] & goes_on & ~columns["truncated"][:-1]
    is_bandit = terminated.all() and not has_successors
    if repeated.any() and not is_bandit:
        warnings.warn(
            f"{source} has runs of terminal flags, the first at row {repeated.argmax()}, which make {repeated.sum():,} "
            "episodes of one step. If the flags mark a goal and not a reset, keep only the first of each run.",
            stacklevel=5,
        )


def from_rows(values: list[PyTree]) -> PyTree:
    """Columns from one value for each step. Lists are an array if their parts have one shape, and else a tuple."""
    first = values[0] if values else None
    if isinstance(first, dict) and all(isinstance(row, dict) and row.keys() == first.keys() for row in values):
        return {key: from_rows([row[key] for row in values]) for key in first}
    is_sequence = isinstance(first, list | tuple) and all(
        isinstance(row, list | tuple) and len(row) == len(first) for row in values
    )
    if not is_sequence:
        return as_arrays("it", values)
    if isinstance(first, list):
        with contextlib.suppress(ValueError):
            return as_arrays("it", values)
    return tuple(from_rows(list(part)) for part in zip(*values, strict=True))


def settle_flags(columns: dict[str, PyTree]) -> bool:
    """Leave both "terminated" and "truncated", and no "dones". Says whether the former may hide time limits."""
    given = {name: columns.pop(name) for name in ("terminated", "truncated", "dones") if name in columns}
    never = np.zeros_like(next(iter(given.values())))
    dones = given.get("dones", never)
    columns["terminated"] = given.get("terminated", dones & ~given.get("truncated", never))
    columns["truncated"] = given.get("truncated", never) | (dones & ~columns["terminated"])
    return len(given) == 1 and "truncated" not in given


def check_limit(length: int, options: Options) -> None:
    if options.limit is not None and length > options.limit:
        raise ValueError(f"an episode has {length} steps, so max_episode_steps cannot be {options.limit}.")


def as_truncated(run: Steps) -> Steps:
    """The run, with its end taken for a time limit."""
    return run.replace(terminated=np.zeros(len(run), bool), truncated=np.arange(len(run)) == len(run) - 1)


def check_endings(episodes: list[Episode], options: Options, source: object) -> None:
    """For files with one flag. Several episodes that end at the greatest length suggest a time limit."""
    lengths = [len(episode) for episode in episodes if episode.terminated[-1]]
    if options.limit is None and lengths and (count := lengths.count(longest := max(lengths))) > 1:
        raise DataError(
            f"{source} does not tell time limits from endings, and {count} episodes end at step {longest}; pass "
            f"max_episode_steps={longest} if that is the limit, or {max(map(len, episodes)) + 1} if they are endings."
        )


def fitting(info: PyTree, lengths: tuple[int, ...]) -> PyTree:
    """The numeric columns of an info that have one of these lengths; `None` if there are none."""
    if isinstance(info, dict):
        parts = {key: fitting(part, lengths) for key, part in info.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    if isinstance(info, tuple):
        return tuple(fitting(part, lengths) for part in info)
    is_column = isinstance(info, np.ndarray) and info.dtype.kind in "biuf" and info.ndim > 0
    return info if is_column and len(info) in lengths else None


def as_groups(tree: PyTree) -> PyTree:
    """Nested dicts only, with a tuple's parts named as Minari names them."""
    if isinstance(tree, tuple):
        tree = {f"{_TUPLE}{index}": part for index, part in enumerate(tree)}
    if not isinstance(tree, dict):
        return tree
    if odd := [key for key in tree if not isinstance(key, str) or "/" in key or key in ("", ".")]:
        raise ValueError(f"the key {odd[0]!r} cannot be a name in a file; use text without a slash.")
    return {key: as_groups(part) for key, part in tree.items() if part is not None}


def from_groups(groups: PyTree) -> PyTree:
    """The inverse of `as_groups`."""
    if not isinstance(groups, dict):
        return groups
    parts, as_tuple = (
        {key: from_groups(part) for key, part in groups.items()},
        [f"{_TUPLE}{i}" for i in range(len(groups))],
    )
    return tuple(parts[key] for key in as_tuple) if parts and parts.keys() == set(as_tuple) else parts

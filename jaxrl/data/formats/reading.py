"""What the readers share: errors that name their place, a limit on sizes, and nested values."""

import contextlib
import csv
import dataclasses
import zipfile
import zlib
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from jaxrl.core.steps import as_arrays
from jaxrl.core.types import PyTree

Arrays: TypeAlias = np.ndarray | dict[str, "Arrays"] | tuple["Arrays", ...]

MAX_BYTES = 16 * 2**30
USE_FROM_TABLE = "name its columns, in jaxrl.data.from_table or with --obs and --actions"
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
    except (*_FAULTS, csv.Error, zipfile.BadZipFile, zlib.error) as error:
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

"""The named columns of a table, as numbers in the order of their steps."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrl.data.formats.reading import DataError, blamed
from jaxrl.data.tables import cells, ordering
from jaxrl.data.tables.sources import Table
from jaxrl.data.tables.times import read_times


@dataclasses.dataclass(frozen=True)
class Log:
    table: Table
    values: dict[str, np.ndarray]  # [rows, width], with NaN where a cell is missing.
    order: np.ndarray  # Each row's index in the table.
    ends: np.ndarray  # Whether the next row is of another episode, or comes after a gap.

    def require(self, name: str, is_good: np.ndarray, problem: str = "is missing") -> None:
        """Refuses the column's first cell, in the table's own order, that is not good."""
        as_given = np.ones(len(self.table), bool)
        as_given[self.order] = is_good
        self.table.require(name, as_given, problem)


def read_log(
    table: Table,
    names: Sequence[str],
    *,
    episode: Sequence[str],
    time: Sequence[str],
    choices: Mapping[str, Sequence[str | float]],
    time_format: str | None,
    max_gap: float | None,
    decimal: str | None,
) -> Log:
    if not table:
        raise DataError(f"{table.sources[0]}: it has no rows.")
    numeric = [name for name in names if not any(isinstance(choice, str) for choice in choices.get(name, ()))]
    mark, values = decimal or cells.find_decimal(table, numeric), {}
    for name in names:
        with blamed(table.sources[0], f"column {name!r}"):
            if name in choices:
                values[name] = cells.read_choices(table, name, choices[name], mark)
            else:
                values[name] = cells.read_numbers(table, name, mark, allow_groups=decimal is not None)

    with blamed(table.sources[0]):
        ids = cells.read_ids(table, episode) if episode else np.zeros(len(table), int)
        if time:
            times, is_clock = read_times(table, time, ids, time_format)
            if is_clock:
                ordering.check_within_days(table, ids, times)
            order = ordering.order_by_time(table, ids, times, np.hstack([*values.values()]))
            cuts = ordering.find_gaps(table, order, ids, times, max_gap)
        else:  # Nothing shows that one file goes on from another.
            ids = table.source_of_row * len(table) + ids
            ordering.check_contiguous(table, ids)
            order, cuts = np.argsort(ids, kind="stable"), np.zeros(len(table) - 1, bool)
    ends = np.append(cuts | (np.diff(ids[order]) != 0), True)
    return Log(table, {name: column[order] for name, column in values.items()}, order, ends)

"""The order of a log's rows, and which row follows which."""

import numpy as np

from jaxrl.data.formats.reading import DataError
from jaxrl.data.tables.sources import Table

_TOLERANCE = 0.5  # Of the usual interval.
_HALF_A_DAY = 12 * 3600


def order_by_time(table: Table, ids: np.ndarray, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows by episode and time. One that is there twice, as where two exports overlap, is taken once."""
    order = np.lexsort((times, ids))
    repeats = np.flatnonzero((np.diff(ids[order]) == 0) & (np.diff(times[order]) == 0))
    first, second = order[repeats], order[repeats + 1]
    if (differs := ~np.isclose(values[first], values[second], rtol=0, atol=0, equal_nan=True).all(1)).any():
        places = " and ".join(table.place(row[differs][0]) for row in (first, second))
        raise DataError(
            f"{places} have the same time, but other values. If they "
            "are of different units or runs, name that column in episode=; if the clocks went back, use UTC."
        )
    return np.delete(order, repeats + 1)


def find_gaps(table: Table, order: np.ndarray, ids: np.ndarray, times: np.ndarray, max_gap: float | None) -> np.ndarray:
    """[rows - 1] whether too much time passes after each row in this order."""
    intervals, is_within = np.diff(times[order]), np.diff(ids[order]) == 0
    if max_gap is not None:  # The margin is for the rounding of large times.
        return intervals > max_gap + 4 * np.spacing(np.abs(times).max())
    usual = np.quantile(intervals[is_within], 0.5, method="lower") if is_within.any() else np.inf
    if (is_early := is_within & (intervals <= usual * (1 - _TOLERANCE))).any():
        raise DataError(
            f"{table.place(order[is_early.argmax() + 1])} comes {intervals[is_early][0]:g} after the row before, but "
            f"the usual interval is {usual:g}. Resample the log; or, if steps are uneven, pass the longest as max_gap=."
        )
    return intervals > usual * (1 + _TOLERANCE)


def check_within_days(table: Table, ids: np.ndarray, times: np.ndarray) -> None:
    """Sorting by the time of day would scramble an episode that is in order but for one leap back at midnight."""
    order = np.argsort(ids, kind="stable")
    falls = np.flatnonzero((np.diff(ids[order]) == 0) & (np.diff(times[order]) < 0))
    is_only = np.bincount(ids[order][falls])[ids[order][falls]] == 1
    if (wraps := falls[is_only & (np.diff(times[order])[falls] < -_HALF_A_DAY)]).size:
        raise DataError(f"{table.place(order[wraps[0] + 1])} is past midnight; name the date too in time=.")


def check_contiguous(table: Table, ids: np.ndarray) -> None:
    """With no times, an episode's rows must stand together, or nothing shows that they are in order."""
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    if (again := np.delete(starts, np.unique(ids[starts], return_index=True)[1])).size:
        raise DataError(f"{table.place(again[0])} returns to an earlier episode; order the rows with time=.")

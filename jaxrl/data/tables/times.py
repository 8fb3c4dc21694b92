"""A table's times as seconds, or as the numbers that they are."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.data.tables.cells import parse_numbers, read_text
from jaxrl.data.tables.sources import Table

_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%d %b %Y")
_ISO = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M:%S%z")  # To find a bad cell among good ones.
_FORMATS = (*_ISO, *_CLOCKS, *_DATES, *(f"{date} {clock}" for date in _DATES for clock in _CLOCKS))
_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])\d\d(\d{4}|\d{6})?")  # Such as 202603011415.
_FRACTION = r":\d\d:\d\d(?P<fraction>[.,]\d+)"
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def read_times(table: Table, names: Sequence[str], ids: np.ndarray, time_format: str | None) -> tuple[np.ndarray, bool]:
    """The times, and whether they are times of day. Several columns, such as a date and a time, are joined."""
    text, column = read_text(table, names), table.columns[names[0]]
    if len(names) == 1 and hasattr(column.type, "unit"):
        ticks = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
        return ticks.to_numpy() / _TICKS[column.type.unit], pa.types.is_time(column.type)
    first = text[0].as_py()
    if time_format is None and _DIGITS.fullmatch(first):
        time_format = "%Y%m%d%H%M%S"[: len(first) - 2]
    if time_format is None:
        if re.fullmatch(r"[+-]?[\d]*[.,]?\d+([eE][+-]?\d+)?", first):
            numbers = parse_numbers(pc.replace_substring(text, ",", "."), ".")
            table.require(names[-1], np.isfinite(numbers), "is not a number, as the first time is")
            return numbers, False
        for zone in (None, "UTC"):  # ISO 8601, with no offsets or with them.
            with contextlib.suppress(pa.ArrowInvalid):
                return text.cast(pa.timestamp("ns", zone)).view(pa.int64()).to_numpy() / _TICKS["ns"], False
    return _parse_formats(table, names[-1], text, ids, [time_format] if time_format else _FORMATS)


def _parse_formats(
    table: Table, name: str, text: pa.Array, ids: np.ndarray, formats: Sequence[str]
) -> tuple[np.ndarray, bool]:
    """By the format that fits every cell. Arrow's `strptime` has no fractions of a second, so they are split off."""
    fractions: np.ndarray | float = 0.0
    if pc.any(pc.match_substring_regex(text, _FRACTION)).as_py():
        digits = pc.struct_field(pc.extract_regex(text, _FRACTION), "fraction")
        fractions = np.nan_to_num(parse_numbers(pc.replace_substring(digits, ",", "."), "."))
        text = pc.replace_substring_regex(text, r"(:\d\d:\d\d)[.,]\d+", r"\1")

    def parse(cells: pa.Array, form: str) -> np.ndarray:
        stamps = pc.strptime(cells, re.sub(r"[.,]%f", "", form), "s", error_is_null=True)
        seconds = stamps.view(pa.int64()).to_numpy(zero_copy_only=False)
        if form.endswith(("%Y %H:%M:%S", "%Y %H:%M")):  # Spreadsheets leave out midnight.
            return np.where(np.isnan(seconds), parse(cells, form.partition(" %H")[0]), seconds)
        return seconds

    sample = text.take(np.linspace(0, len(text) - 1, 50).astype(int))
    fits = {form: np.count_nonzero(~np.isnan(parse(sample, form))) for form in formats}
    best = [form for form, count in fits.items() if count == max(fits.values())]
    parsed = {form: parse(text, form) for form in (best if any(fits.values()) else best[:1])}
    form = min(parsed, key=lambda form: np.count_nonzero(np.isnan(parsed[form])))
    like = f"of the form {form}" if any(fits.values()) or len(formats) == 1 else "of a known form"
    table.require(name, ~np.isnan(parsed[form]), f"is not a time {like}; mend it, or pass time_format=")
    firsts = np.unique(ids, return_index=True)[1][ids]
    for other, seconds in parsed.items():
        if not np.isnan(seconds).any():  # For episodes within a day, both readings give the same intervals.
            agrees = seconds - seconds[firsts] == parsed[form] - parsed[form][firsts]
            table.require(name, agrees, f"may have the day or the month first; pass time_format={form!r} or {other!r}")
    return parsed[form] + fractions, not re.search("%[djFDs]", form)

"""A table's cells as numbers, flags, choices and ids."""

import contextlib
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.data.formats import arrow
from jaxrl.data.paths import natural_key
from jaxrl.data.tables.sources import Table, as_mask, is_text

_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MAY_BE_THOUSANDS = r"^[+\x{2212}-]?[1-9]\d{0,2}[.,]\d{3}$"
_TRUTHS = ("false", "true", "no", "yes", "off", "on")


def find_decimal(table: Table, names: Iterable[str]) -> str:
    """The mark that more cells have, unless each of those could as well be grouping thousands."""
    texts = {name: table.columns[name] for name in names if is_text(table.columns[name])}
    marked = {mark: {name: as_mask(pc.match_substring(text, mark)) for name, text in texts.items()} for mark in ".,"}
    mark = max(marked, key=lambda mark: sum(map(np.count_nonzero, marked[mark].values())))
    if (mark, table.delimiter) != (".", ","):
        found = {name: flags for name, flags in marked[mark].items() if flags.any()}
        if all(_matches(texts[name], _MAY_BE_THOUSANDS)[flags].all() for name, flags in found.items()):
            for name, flags in found.items():
                table.require(name, ~flags, "may have decimals or thousands; pass decimal='.' or decimal=','")
    return mark


def parse_numbers(text: pa.Array, decimal: str, *, allow_groups: bool = False) -> np.ndarray:
    """NaN where a cell is not a number. Thousands may be grouped if a decimal mark follows, or with `allow_groups`."""

    def with_point(cells: pa.Array) -> pa.Array:
        return cells if decimal == "." else pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")

    with contextlib.suppress(pa.ArrowInvalid):
        return with_point(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
    text = pc.replace_substring_regex(pc.replace_substring(text, "\u2212", "-"), r"^\+", "")
    separator = "[.,' \xa0\u202f]".replace(decimal, "")
    is_grouped = _matches(text, rf"^-?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal}]\d+){'?' * allow_groups}$")
    text = with_point(pc.if_else(is_grouped, pc.replace_substring_regex(text, separator, ""), text))
    return pc.if_else(_matches(text, _NUMBER), text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)


def read_numbers(table: Table, name: str, decimal: str, *, allow_groups: bool) -> np.ndarray:
    """[rows, width], with NaN where a cell is missing. A column of lists has their width, and true and false count."""
    column = table.columns[name]
    if is_text(column):
        truths = pc.index_in(pc.utf8_lower(column.drop_null()[:1]), pa.array(_TRUTHS))
        if truths.null_count < len(truths):
            values = pc.index_in(pc.utf8_lower(column), pa.array(_TRUTHS)).to_numpy(zero_copy_only=False) % 2
        else:
            values = parse_numbers(column, decimal, allow_groups=allow_groups)
    elif hasattr(column, "value_lengths"):
        widths = column.value_lengths().fill_null(-1).to_numpy()
        table.require(name, (widths == widths[0]) & (widths > 0), "is not as long as the column's first list")
        values = np.asarray(arrow.to_numpy(column))
    elif pa.types.is_boolean(column.type) or pa.types.is_decimal(column.type):
        values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    else:
        values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf":
        table.require(name, np.zeros(len(table), bool), "is not a number")
    values = values.reshape(len(table), -1).astype(float)
    is_good = (np.abs(values) <= np.finfo(np.float32).max).all(1) | as_mask(column.is_null())
    advice = ""
    if is_text(column) and np.isnan(values).all():
        advice = f"; if the column holds categories, list them in choices={{{name!r}: [...]}}"
    if is_text(column) and re.fullmatch(r"\W?[0-9]+([.,'\s][0-9]+)+", str(column[is_good.argmin()])):
        advice = f" with the decimal mark {decimal!r}; pass decimal= to choose the mark, and allow thousands separators"
    table.require(name, is_good, f"is not a finite number{advice}")
    return values


def read_choices(table: Table, name: str, choices: Sequence[str | float], decimal: str) -> np.ndarray:
    """[rows, 1], the index of each cell among the choices, with NaN where it is missing."""
    column = table.columns[name]
    if all(isinstance(choice, str) for choice in choices):
        indices = pc.index_in(column.cast(pa.large_string()), pa.array(choices))
    else:
        values = read_numbers(table, name, decimal, allow_groups=False)[:, 0]
        indices = pc.index_in(pa.array(values.astype(np.float32)), pa.array(np.array(choices, np.float32)))
    table.require(name, as_mask(pc.or_(indices.is_valid(), column.is_null())), f"is not one of {list(choices)}")
    return indices.to_numpy(zero_copy_only=False).astype(float)[:, None]


def read_text(table: Table, names: Sequence[str]) -> pa.Array:
    """The cells of these columns, with spaces between. None may be missing."""
    for name in names:
        table.require(name, ~as_mask(table.columns[name].is_null(nan_is_null=True)), "is missing")
    parts = [table.columns[name].cast(pa.large_string()) for name in names]
    return pc.binary_join_element_wise(*parts, pa.scalar(" ", pa.large_string()))


def read_ids(table: Table, names: Sequence[str]) -> np.ndarray:
    """The rank of each row's id, which does not depend on the order of the rows."""
    encoded = read_text(table, names).dictionary_encode()
    keys = [(natural_key(text), text) for text in encoded.dictionary.to_pylist()]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[encoded.indices.to_numpy()]


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(text, pattern))

"""A history's rows as CSV. Rows are streamed, so a file of any length takes little memory."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxrl.core.files import replacing
from jaxrl.training.history import COUNTS, Entry
from jaxrl.training.saving.files import Damaged


def read(path: Path, *, until: float = math.inf) -> Iterator[Entry]:
    """The rows up to a step. A last line without an end is from a crash, and is left out."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(line for line in file if line.endswith(("\n", "\r")))
        header = next(reader, [])
        for cells in filter(None, reader):
            try:
                row = {name: _number(name, cell) for name, cell in zip(header, cells, strict=True)}
                if row["step"] > until:
                    return
            except (ValueError, KeyError, OverflowError) as error:
                raise Damaged(f"{path} is damaged in line {reader.line_num} ({error!r}); mend or delete it.") from None
            yield row
            if row["step"] == until:  # What follows may be anything, after a power cut.
                return


def append(path: Path, row: Entry) -> None:
    """Add a row. A new column, as when evaluation is turned on later, makes the file be written again."""
    header = _header(path)
    if row.keys() - header:
        header = list(dict.fromkeys([*header, *row]))
        _write(path, header, read(path))
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(_line(row.get(name, math.nan) for name in header))


def cut(path: Path, step: int) -> None:
    """Drop all that follows this step."""
    if header := _header(path):
        _write(path, header, read(path, until=step) if step else [])


def _write(path: Path, header: list[str], rows: Iterable[Entry]) -> None:
    with replacing(path) as file:
        file.write(_line(header))
        file.writelines(_line(row.get(name, math.nan) for name in header) for row in rows)


def _header(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return next(csv.reader(file), [])


def _line(cells: Iterable[object]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerow(cells)
    return text.getvalue()


def _number(name: str, cell: str) -> float:
    return int(float(cell)) if name in COUNTS else float(cell or "nan")

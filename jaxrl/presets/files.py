"""Reading a TOML or JSON config file."""

import codecs
import json
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.core import validate
from jaxrl.core.types import Table

T = TypeVar("T")


def read(path: str | os.PathLike[str]) -> Table:
    """The file's settings, with underscores for the dashes in their keys."""
    file = Path(path)
    try:
        if file.suffix.lower() not in (".toml", ".json"):
            raise ValueError("a config file's name must end in .toml or .json.")
        raw = file.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        is_json = file.suffix.lower() == ".json"
        table = json.loads(text, object_pairs_hook=_once_each) if is_json else tomllib.loads(text)
        if not isinstance(table, dict):
            raise ValueError('expected an object of settings, such as {"gamma": 0.99}.')
        table = _keyed(table)
        for name in table.keys() - {"record"}:
            validate.nesting(name, table[name])
            if is_json:
                table[name] = _keyed(table[name], is_deep=name != "task_settings")
    except RecursionError:
        raise ValueError(f"{file}: its lists or tables are nested too deeply.") from None
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return table


def _keyed(value: Any, *, is_deep: bool = False) -> Any:
    """A table with underscores for the dashes in its keys. Deeper keys of a task's settings are the user's data."""
    if not isinstance(value, dict):
        return value
    return _once_each(
        (key.replace("-", "_"), _keyed(part, is_deep=True) if is_deep else part) for key, part in value.items()
    )


def _once_each(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for name, value in pairs:
        if name in table:
            raise ValueError(f"{name} is given twice.")
        table[name] = value
    return table

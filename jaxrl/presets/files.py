"""Reading a TOML or JSON config file."""

import codecs
import json
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's settings, with underscores for the dashes in their keys."""
    file = Path(path)
    try:
        if file.suffix.lower() not in (".toml", ".json"):
            raise ValueError("a config file's name must end in .toml or .json.")
        raw = file.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        is_json = file.suffix.lower() == ".json"
        table = json.loads(text, object_pairs_hook=_keyed) if is_json else _keyed(tomllib.loads(text).items())
        if not isinstance(table, dict):
            raise ValueError('expected an object of settings, such as {"gamma": 0.99}.')
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return table


def _keyed(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if (name := key.replace("-", "_")) in table:
            raise ValueError(f"{name} is given twice.")
        table[name] = value
    return table

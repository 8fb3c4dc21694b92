"""Names in messages. Imports no JAX, so that the command line can answer quickly."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from jaxrl.messages import sb3_names

T = TypeVar("T")


def printable(text: object) -> str:
    """With escapes for what a terminal would obey or cannot encode, line breaks included."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(text))


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """One line that names the nearest valid name."""
    valid = list(valid)
    return f"unknown {kind} {name!r}{suggestion(name, valid) if valid else '; there are none to choose from.'}"


def suggestion(name: object, valid: Iterable[str], *, cutoff: float = 0.0) -> str:
    """The end of a sentence, with the nearest valid name if it is as similar as `cutoff`, from 0 to 1."""
    by_lowercase = {option.lower(): option for option in valid}
    if pointer := sb3_names.pointer(str(name), by_lowercase.values()):
        return pointer
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=cutoff)
    return f"; did you mean {by_lowercase[nearest[0]]!r}?" if nearest else "."


def look_up(kind: str, name: object, table: Mapping[str, T]) -> T:
    """`table[name]`, or a `ValueError` with the nearest valid name."""
    if not isinstance(name, str) or name not in table:
        raise ValueError(unknown(kind, name, table))
    return table[name]

"""A sweep's folder: its axes, and a run's folder for each member."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.storage import files
from jaxrl.storage.fingerprint import differences
from jaxrl.storage.run_config import written

SWEEP = "sweep.json"


def written_axes(axes: dict[str, tuple[Any, ...]]) -> dict[str, list[Any]]:
    return {name: [written(name, value) for value in values] for name, values in axes.items()}


def members(folder: Path, axes: dict[str, list[Any]]) -> list[Path]:
    """In the order of the axes. A name has the values that are short and plain, and the others' places."""

    def words(name: str) -> list[str]:
        texts = [str(value).lower() for value in axes[name]]
        are_plain = all(re.fullmatch(r"[\w.+-]{1,16}", text) for text in texts) and len(set(texts)) == len(texts)
        return [f"{name}={text}" if are_plain else f"{name}-{place}" for place, text in enumerate(texts)]

    return [folder / ",".join(point) for point in itertools.product(*map(words, axes))]


def read_axes(folder: Path) -> dict[str, list[Any]]:
    axes = files.read_document(folder / SWEEP).get("axes")
    if not isinstance(axes, dict) or "seed" not in axes or not all(map(str.isidentifier, axes)):
        raise files.Damaged(f"{folder / SWEEP} is damaged: its axes cannot be read.")
    for name, values in axes.items():
        if not isinstance(values, list) or not values or (name == "seed" and set(map(type, values)) != {int}):
            raise files.Damaged(f"{folder / SWEEP} is damaged: {name} cannot be {values!r:.60}.")
    return axes


@contextlib.contextmanager
def owned(folder: Path, axes: dict[str, list[Any]]) -> Iterator[None]:
    """Lock the folder for a sweep with these axes. They may have gained seeds."""
    files.claim(folder, SWEEP, "sweep")
    with files.locked(folder, "sweep"):
        saved = read_axes(folder) if (folder / SWEEP).exists() else {}
        grown = saved | {"seed": axes["seed"]} if saved and set(saved["seed"]) <= set(axes["seed"]) else saved or axes
        if found := list(differences(grown, axes)) or list(differences(list(grown), list(axes), "the order")):
            raise ValueError(f"{folder} holds a sweep with other axes: {'; '.join(found)}.")
        if saved != axes:
            files.write_document(folder / SWEEP, {"axes": axes})
        yield

"""The files that a path, a folder or a glob stands for."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxrl.data.formats.reading import DataError


def find_files(path: Path, in_folder: Callable[[Path], Iterable[Path]]) -> list[Path]:
    matches = [path] if path.exists() else _matches(path)
    found = {source for match in matches for source in (in_folder(match) if match.is_dir() else [match])}
    if not found:
        raise DataError(f"{path}: " + ("it holds no data files." if matches else "there is no such file or folder."))
    return sorted(found, key=natural_key)


def natural_key(name: object) -> str:
    """Sorts 10 after 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))


def _matches(pattern: Path) -> list[Path]:
    """The part of a glob that names a folder as it stands is no pattern, whatever brackets it has."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path(pattern.anchor))
    return [root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]

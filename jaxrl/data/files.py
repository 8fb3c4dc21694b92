"""`load` and `save`: telling the formats apart."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxrl.core import checks, names
from jaxrl.data.episodes import Dataset, Episode, as_dataset, concatenate
from jaxrl.data.formats import hdf5, minari, minari_ids, npz, pickles, rllib
from jaxrl.data.formats.reading import DataError, Options, blamed

MAX_BYTES = 16 * 2**30
_WRITERS = {"minari": minari.write, "npz": npz.write, "rllib": rllib.write}
_SUFFIXES = {".npz": "npz", ".json": "rllib", ".jsonl": "rllib", "": "minari"}
_UNREAD = {
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    pickles.MAGIC: "a pickle, which could run code, so it is not read",
}
_IN_A_FOLDER = (".json", ".jsonl", ".npz", ".h5", ".hdf5")
_RLLIB_PARQUET = ("[!.]*.parquet", "run-*/[!.]*.parquet", "*/run-*/[!.]*.parquet")  # OUTPUT/ENVIRONMENT/run-.../


def load(
    path: str | os.PathLike[str],
    *,
    max_episode_steps: int | None = None,
    policy_id: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """The episodes in a Minari data set, RLlib's JSON or Parquet, D4RL-style HDF5 or `.npz`. No code in them is run.

    Args:
        path: A file, a folder or a glob.
        max_episode_steps: The time limit, for files with one flag for both kinds of episode end.
        policy_id: Of multi-agent RLlib batches, the one policy to read; by default all.
        max_bytes: The most that the files may expand to, and sixteen times the most for one compressed JSON column.

    Raises:
        DataError: With the file's name, and the line or episode and the column where there is one.
    """
    limit = None if max_episode_steps is None else checks.count("max_episode_steps", max_episode_steps)
    options = Options(limit=limit, policy_id=policy_id, max_bytes=checks.count("max_bytes", max_bytes))
    parts, batch_files = [], []
    for source in _sources(minari_ids.located(Path(os.path.expanduser(path)))):
        with blamed(source):
            if minari.holds(source):
                parts.append(minari.read(source, options))
                continue
            with open(source, "rb") as file:
                start = file.read(4)
            if start == b"\x89HDF":
                parts.append(hdf5.read_flat(source, options))
            elif start == b"PK\x03\x04":
                parts.append(npz.read(source, options))
            elif kind := next((kind for magic, kind in _UNREAD.items() if start.startswith(magic)), None):
                raise ValueError(f"it is {kind}.")
            else:
                batch_files.append(source)
    if batch_files:  # Together, since an episode may go on in the next file.
        parts.append(rllib.read(batch_files, options))
    with blamed(path):
        data = parts[0] if len(parts) == 1 else concatenate(parts)
    if not data:
        raise DataError(f"{path}: it holds no episodes.")
    return data


def save(
    path: str | os.PathLike[str], data: Sequence[Episode], *, format: str | None = None, overwrite: bool = False
) -> None:
    """Write episodes. A crash leaves no half of a file.

    Args:
        format: "npz", "rllib" or "minari". By default the suffix decides: .npz, .json or .jsonl, or none for a
            Minari folder.
        overwrite: Replace a file, or a Minari data set, that is there.
    """
    path, data = Path(os.path.expanduser(path)), as_dataset("data", data)
    if format is None and (format := _SUFFIXES.get(path.suffix.lower())) is None:
        raise ValueError(f"cannot tell a format from {path.name!r}; end it in .npz or .json, or pass format=.")
    write = names.look_up("format", format, _WRITERS)
    if format == "minari":
        path = minari_ids.listable(path)
    if path.exists() and not overwrite and not (path.is_dir() and not any(path.iterdir())):
        raise ValueError(f"{path} exists; choose another name, or pass overwrite=True.")
    write(path, data)


def _matches(pattern: Path) -> list[Path]:
    """The part of a glob that names a folder as it stands is no pattern, whatever brackets it has."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path(pattern.anchor))
    return [root / match for match in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]


def _sources(path: Path) -> list[Path]:
    matches = [path] if path.exists() else _matches(path)
    found: set[Path] = set()
    for match in matches:
        if match.is_dir() and not minari.holds(match):
            inner = (entry for entry in match.iterdir() if not entry.name.startswith("."))
            own = {entry for entry in inner if entry.suffix.lower() in _IN_A_FOLDER and entry.is_file()}
            found |= own or {entry for pattern in _RLLIB_PARQUET for entry in match.glob(pattern)}
        else:
            found.add(match)
    if not found:
        raise DataError(f"{path}: " + ("it holds no data files." if matches else "there is no such file or folder."))
    # So that file 10 follows file 9.
    return sorted(found, key=lambda source: re.sub(r"\d+", lambda number: number[0].zfill(20), str(source)))

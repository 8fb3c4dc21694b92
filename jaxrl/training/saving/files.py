"""Writing files so that a crash leaves either the old one or the new one, and keeping other processes out."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

FORMAT = 1
UNFINISHED = ".unfinished"
TENSORBOARD = "tensorboard"
_LOCK = ".lock"


class Damaged(ValueError):
    """Something stored cannot be read as it was written."""


@contextlib.contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file's name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + UNFINISHED)
    try:
        with open(draft, mode, **({} if "b" in mode else {"encoding": "utf-8", "newline": ""})) as file:  # type: ignore[call-overload]
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_document(path: Path, document: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT} | document, indent=2, allow_nan=False) + "\n")


def read_document(path: Path) -> dict[str, Any]:
    """What `write_document` wrote, provided that this release knows its format."""
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged, or was not written by jaxrl: {error!r}.") from None
    if version != FORMAT:
        raise ValueError(f"{path} has the format {version!r}, but this jaxrl reads up to {FORMAT}; upgrade jaxrl.")
    return document


def claim(folder: Path, document: str, kind: str) -> None:
    """Make sure of a folder that is new, empty, or has this document."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; choose a folder for the {kind}.")
    if (folder / document).is_file():
        read_document(folder / document)
    elif folder.is_dir() and {entry.name for entry in folder.iterdir()} - {_LOCK, document + UNFINISHED, TENSORBOARD}:
        raise ValueError(f"{folder} is not empty and holds no {kind}; choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """The system drops the lock when its holder dies."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"{folder} is in use by another {kind}; wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()

"""Paths, and writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

UNFINISHED = ".unfinished"
_LONGEST_NAME = 255


def absolute(path: str | os.PathLike[str]) -> Path:
    """A user's path, which stays the same place if an environment or a callback changes the working directory."""
    return Path(os.path.expanduser(path)).absolute()


def unused(path: Path) -> Path:
    """`path`, with a number after it if it is taken."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(option for option in itertools.chain([path], numbered) if not option.exists())


@contextlib.contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file's name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    name = os.fsencode(path.name)
    has_room = len(name) + len(UNFINISHED) <= _LONGEST_NAME
    draft = path.with_name(f"{path.name if has_room else zlib.crc32(name)}{UNFINISHED}")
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

"""A comparison's folder: the names of its agents and tasks, and a sweep's folder for each pair."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from jaxrl.storage import files

COMPARISON = "comparison.json"


def place(agent: str, task: str) -> str:
    """Where a pair's sweep is within the folder. Names such as "ALE/Pong-v5" are percent-encoded."""
    return f"{_encode(agent)}/{_encode(task)}"


def check_names(agents: Sequence[str], tasks: Sequence[str]) -> None:
    for kind, names in (("agents", agents), ("tasks", tasks)):
        if not names or not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"the {kind} need names that are text, but have {list(names)}.")
        if len({name.casefold() for name in names}) < len(names):  # Some file systems ignore case.
            raise ValueError(f"the {kind} need names that differ in more than case, but have {list(names)}.")


def read_names(folder: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    document = files.read_document(folder / COMPARISON)
    try:
        check_names(agents := tuple(document["agents"]), tasks := tuple(document["tasks"]))
    except (KeyError, TypeError, ValueError):
        raise files.Damaged(f"{folder / COMPARISON} is damaged: its agents and tasks cannot be read.") from None
    return agents, tasks


@contextlib.contextmanager
def owned(folder: Path, agents: Sequence[str], tasks: Sequence[str]) -> Iterator[None]:
    """Lock the folder. The names are those of the latest call; the runs of other agents and tasks stay."""
    files.claim(folder, COMPARISON, "comparison")
    with files.locked(folder, "comparison"):
        if not (folder / COMPARISON).exists() or read_names(folder) != (tuple(agents), tuple(tasks)):
            files.write_document(folder / COMPARISON, {"agents": list(agents), "tasks": list(tasks)})
        yield


def _encode(name: str) -> str:
    return quote(name, safe="=,+ ").replace(".", "%2E")

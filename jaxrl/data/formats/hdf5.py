"""HDF5 groups as pytrees, and D4RL's flat files."""

import math
from pathlib import Path
from typing import Any

from jaxrl.core import extras
from jaxrl.core.types import PyTree
from jaxrl.data.episodes import Dataset
from jaxrl.data.formats.reading import STEP_COLUMNS, Options, flat_episodes, from_groups

_DEEPEST = 16
_MOST_MEMBERS = 10_000


def opened(path: Path, mode: str = "r") -> Any:
    return extras.load("h5py", extra="data").File(path, mode)


def read_flat(path: Path, options: Options) -> Dataset:
    with opened(path) as file:
        table = read_members(file, options, {"infos", *STEP_COLUMNS})
        table |= {name: None for name in file if name not in table}
    return Dataset(flat_episodes(table, table.get("infos"), options, path))


def member(group: Any, name: str) -> Any:
    """Links are not followed, since they could lead to other files."""
    if name not in group:
        raise KeyError(name)
    if type(group.get(name, getlink=True)).__name__ != "HardLink":
        raise ValueError(f"column {name!r} is a link, which is not followed.")
    return group[name]


def read_members(group: Any, options: Options, wanted: set[str]) -> dict[str, PyTree]:
    """Those of these members that are there. Their sizes are checked before any is read."""
    members = iter(range(_MOST_MEMBERS))

    def outline(node: Any, depth: int) -> Any:
        if next(members, None) is None or depth > _DEEPEST:
            raise ValueError(f"{node.name} has too many groups within it, or contains itself.")
        if hasattr(node, "keys"):
            return {name: outline(member(node, name), depth + 1) for name in node}
        if node.is_virtual or node.external:
            raise ValueError(f"column {node.name!r} is stored in another file, which is not read.")
        options.spend(math.prod(node.shape or ()) * node.dtype.itemsize)
        return node

    def read(node: Any) -> PyTree:
        if isinstance(node, dict):
            return {name: read(part) for name, part in node.items()}
        try:
            return node[()]
        except OSError as error:
            raise ValueError(f"column {node.name!r} cannot be read: {error}") from None

    return from_groups(read({name: outline(member(group, name), 0) for name in group if name in wanted}))


def write_members(group: Any, groups: dict[str, PyTree]) -> None:
    for name, part in groups.items():
        if isinstance(part, dict):
            write_members(group.create_group(name), part)
        else:
            group.create_dataset(name, data=part)

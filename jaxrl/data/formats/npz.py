"""NumPy archives: our own, the rollouts of imitation and Stable Baselines, and those with a row for each step.

Ours has the episodes end to end. "lengths", "terminated" and "truncated" have a row for each episode; "obs" T + 1;
"actions", "rewards" and "info" T. Nested parts are named as in "obs/arm". "jaxrl" is JSON: the format and the spaces.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import checks, files
from jaxrl.core.steps import as_flags
from jaxrl.core.types import PyTree
from jaxrl.data.episodes import Dataset, Episode, joined, rows, shared
from jaxrl.data.formats import space_text
from jaxrl.data.formats.reading import (
    NAMES,
    STEP_COLUMNS,
    Options,
    as_groups,
    blamed,
    check_endings,
    check_limit,
    flat_episodes,
    from_groups,
)

FORMAT = 1
_HEADER = "jaxrl"
_FLAGS = {*NAMES["terminated"], *NAMES["truncated"], *NAMES["dones"]}


def read(path: Path, options: Options) -> Dataset:
    groups: dict[str, Any] = {}
    with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
        options.spend(sum(member.file_size for member in archive.zip.infolist()))
        if not any(member.filename.endswith(".npy") for member in archive.zip.infolist()):
            raise ValueError("it is a zip file with no arrays; unpack it first.")
        for name in archive:
            *parents, last = name.split("/")
            with blamed(path, f"column {name!r}"):
                try:
                    column = archive[name]
                except ValueError:  # Objects, which would need unpickling.
                    if name.split("/")[0] in STEP_COLUMNS:
                        raise
                    continue
                functools.reduce(lambda group, parent: group.setdefault(parent, {}), parents, groups)[last] = column
    table = from_groups(groups)
    if _HEADER not in table:
        if table.keys() >= {"indices", "obs", "acts", "terminal"} and len(table["obs"]) != len(table["acts"]):
            return Dataset(_from_imitation(path, table, options))
        has_only_starts = "episode_starts" in table and not table.keys() & _FLAGS
        if has_only_starts:  # Stable Baselines, whose last episode is complete.
            table["dones"] = np.append(as_flags("column 'episode_starts'", table["episode_starts"].ravel())[1:], True)
            if "obs" in table and len(table["dones"]) != (size := checks.leading_axes("obs", table["obs"])[0]):
                raise ValueError(
                    f"column 'episode_starts' has {len(table['dones'])} rows, but column 'obs' has {size}."
                )
        return Dataset(flat_episodes(table, table.get("infos"), options, path, marks_every_end=has_only_starts))
    header = json.loads(str(table[_HEADER]))
    if header["format"] != FORMAT:
        raise ValueError(f"it has the format {header['format']!r}, but this jaxrl reads up to {FORMAT}; upgrade jaxrl.")
    return Dataset(_episodes(path, table), spec=space_text.read(header))


def write(path: Path, data: Dataset) -> None:
    table = {name: joined([getattr(episode, name) for episode in data]) for name in ("obs", "actions", "rewards")}
    table |= {name: np.array([getattr(e, name)[-1] for e in data]) for name in ("terminated", "truncated")}
    table |= {"lengths": data.lengths, "info": shared([rows(e.info, slice(-len(e), None)) for e in data])}
    table[_HEADER] = np.array(json.dumps({"format": FORMAT} | (space_text.write(data.spec) if data.spec else {})))
    arrays = dict(_named("", as_groups(table)))
    with files.replacing(path, "wb") as file:
        np.savez_compressed(file, **arrays)


def _named(prefix: str, groups: dict[str, PyTree]) -> Iterator[tuple[str, Any]]:
    for name, part in groups.items():
        yield from _named(f"{prefix}{name}/", part) if isinstance(part, dict) else [(prefix + name, part)]


def _from_imitation(path: Path, table: dict[str, PyTree], options: Options) -> list[Episode]:
    """Laid out as ours is, but "indices" has the row at which each later episode starts, and there is one flag."""
    lengths = np.diff(table["indices"].astype(int), prepend=0, append=len(table["acts"]))
    if (lengths < 1).any() or table["terminal"].shape != lengths.shape:
        raise ValueError("column 'indices' must rise within column 'acts', and have one row less than 'terminal'.")
    check_limit(lengths.max(), options)
    is_ended = as_flags("column 'terminal'", table["terminal"]) & (lengths != options.limit)
    ours = {"obs": table["obs"], "actions": table["acts"], "lengths": lengths}
    ours |= {"terminated": is_ended, "truncated": ~is_ended} | ({"rewards": table["rews"]} if "rews" in table else {})
    episodes = list(_episodes(path, ours))
    check_endings(episodes, options, path)
    return episodes


def _episodes(path: Path, table: dict[str, PyTree]) -> Iterator[Episode]:
    lengths, start = table["lengths"].tolist(), 0
    sizes = dict.fromkeys(("actions", "rewards", "info"), sum(lengths)) | dict.fromkeys(
        ("terminated", "truncated"), len(lengths)
    )
    for name, size in (sizes | {"obs": sum(lengths) + len(lengths)}).items():
        if name in table and (found := checks.leading_axes(name, table[name])[0]) != size:
            raise ValueError(f"column {name!r} has {found} rows, but the episodes' lengths need {size}.")
    for index, length in enumerate(lengths):
        with blamed(path, f"episode {index}"):
            episode = Episode(
                obs=rows(table["obs"], slice(start + index, start + index + length + 1)),
                **{
                    name: rows(table.get(name), slice(start, start + length)) for name in ("actions", "rewards", "info")
                },
                **{name: table[name][index] for name in ("terminated", "truncated")},
            )
        yield episode
        start += length

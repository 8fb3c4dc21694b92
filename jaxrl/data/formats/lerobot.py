"""LeRobot's Parquet files, without their videos and images."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from jaxrl.data.episodes import Dataset, joined, rows
from jaxrl.data.formats import arrow
from jaxrl.data.formats.columns import read_episodes
from jaxrl.data.formats.reading import Arrays, Options, blamed

FILES = "data/chunk-*/*.parquet"
_PLACES = ("episode_index", "frame_index")
_SCALARS = ("next.reward", "next.done", "next.success", "task_index", "timestamp")


def holds(names: Collection[str]) -> bool:
    return all(name in names for name in _PLACES)


def read(paths: list[Path], options: Options) -> Dataset:
    """Together, since a file may have one episode, and only all of them show a time limit."""
    parts = []
    for path in paths:
        with blamed(path):
            parts.append(_read_file(path, options))
    with blamed(paths[0]):
        table = joined(parts)
        return Dataset(read_episodes(table, options, paths[0], info=table["info"], ends=table["ends"]))


def _read_file(path: Path, options: Options) -> dict[str, Arrays]:
    names = arrow.parquet_names(path)
    parts = {kind: [name for name in names if name.partition(".")[0] == kind] for kind in ("observation", "action")}
    parts["observation"] = [name for name in parts["observation"] if not name.startswith("observation.image")]
    parts["action"] = ["action"] if "action" in names else parts["action"]
    if missing := [kind for kind, found in parts.items() if not found]:
        raise ValueError(f"it has no {missing[0]} but for videos and images; its columns are {names[:20]}.")
    wanted = [*parts["observation"], *parts["action"], *(name for name in (*_PLACES, *_SCALARS) if name in names)]
    stored = arrow.read_parquet(path, options, wanted)
    columns = {name: arrow.to_numpy(stored[name]) for name in wanted}

    episode, frame = (np.ravel(np.asarray(columns[name])) for name in _PLACES)
    order = np.lexsort((frame, episode))
    ordered = rows(columns, order)
    ends = np.append((np.diff(episode[order]) != 0) | (np.diff(frame[order]) != 1), True)
    table = {
        kind: ordered[found[0]] if len(found) == 1 else {name.partition(".")[2]: ordered[name] for name in found}
        for kind, found in parts.items()
    }
    if "next.reward" in ordered:
        table["reward"] = ordered["next.reward"]
    if "next.done" in ordered:  # Some sets flag the frame before the last too.
        table["done"] = np.ravel(ordered["next.done"]) * ends
    info = {name.removeprefix("next."): ordered[name] for name in _SCALARS[2:] if name in ordered}
    return table | {"info": info, "ends": ends}

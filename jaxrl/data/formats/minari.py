"""Minari data sets, in HDF5, Arrow or Parquet.

Minari's own reader is not used, since it may make the environment that a data set names, which imports a module.
"""

import io
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from jaxrl.core import extras, files, host_arrays, spaces
from jaxrl.core.spaces import Spec
from jaxrl.core.types import PyTree
from jaxrl.data.conforming import spec_of
from jaxrl.data.episodes import Dataset, Episode, rows
from jaxrl.data.formats import hdf5, space_text
from jaxrl.data.formats.reading import Options, as_groups, blamed, fitting

_METADATA, _MAIN = "metadata.json", "main_data.hdf5"
_VERSION = "0.5.4"  # The first that can be told that images are not JPEG.
_COLUMNS = {
    "obs": "observations",
    "actions": "actions",
    "rewards": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def holds(path: Path) -> bool:
    """Whether this is a data set's folder, its data folder or its main file."""
    return path.name == _MAIN or any((_data_folder(path) / name).is_file() for name in (_METADATA, _MAIN))


def read(path: Path, options: Options) -> Dataset:
    folder = _data_folder(path)
    if (folder / _METADATA).is_file():
        with blamed(folder / _METADATA):
            options.spend((folder / _METADATA).stat().st_size)
            metadata = json.loads((folder / _METADATA).read_bytes())
    else:  # Before Minari 0.5.
        with hdf5.opened(folder / _MAIN) as file:
            metadata = dict(file.attrs)
    spec, kind, count = space_text.read(metadata), metadata.get("data_format", "hdf5"), int(metadata["total_episodes"])
    if kind not in ("hdf5", "arrow", "parquet"):
        raise ValueError(f"the data_format {kind!r} is not one of hdf5, arrow and parquet.")
    episodes = (
        _from_hdf5(folder, count, spec, options) if kind == "hdf5" else _from_arrow(folder, kind, count, spec, options)
    )
    return Dataset(episodes, spec=spec)


def write(path: Path, data: Dataset) -> None:
    if not data.has_rewards:
        raise ValueError("Minari needs rewards, and these episodes have none; write .npz.")
    if path.is_file() or (path.exists() and any(path.iterdir()) and not (path / "data" / _METADATA).is_file()):
        raise ValueError(f"{path} is not a Minari data set, so it is not replaced.")
    metadata = {"dataset_id": path.name, "minari_version": _VERSION, "data_format": "hdf5", "jpeg_encoding": False}
    metadata |= {"total_episodes": len(data), "total_steps": int(data.lengths.sum())} | space_text.write(spec_of(data))
    draft, old = (path / f"data{suffix}" for suffix in (files.UNFINISHED, ".replaced"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with hdf5.opened(draft / _MAIN, "w") as file:
            for index, episode in enumerate(data):
                group = file.create_group(f"episode_{index}")
                group.attrs.update(id=index, total_steps=len(episode))
                columns = {theirs: getattr(episode, ours) for ours, theirs in _COLUMNS.items()}
                hdf5.write_members(
                    group, as_groups(columns | {"infos": episode.info if isinstance(episode.info, dict) else {}})
                )
        files.sync(draft / _MAIN)
        with files.replacing(draft / _METADATA) as file:
            json.dump(metadata | {"dataset_size": round((draft / _MAIN).stat().st_size / 1e6, 1)}, file)
        if (path / "data").exists():
            (path / "data").rename(old)
        draft.rename(path / "data")
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _data_folder(path: Path) -> Path:
    if path.name == _MAIN:
        return path.parent
    return path / "data" if (path / "data").is_dir() else path


def _from_hdf5(folder: Path, count: int, spec: Spec | None, options: Options) -> Iterator[Episode]:
    with blamed(folder / _MAIN), hdf5.opened(folder / _MAIN) as file:
        for index in range(count):
            with blamed(folder / _MAIN, f"episode {index}"):
                group = hdf5.member(file, f"episode_{index}")
                episode = _episode(hdf5.read_members(group, options, {"infos", *_COLUMNS.values()}), spec, options)
            yield episode


def _from_arrow(folder: Path, kind: str, count: int, spec: Spec | None, options: Options) -> Iterator[Episode]:
    """Each column has T + 1 rows."""
    arrow = extras.load("pyarrow.dataset", extra="data")
    if spec is None:
        raise ValueError(f"{_METADATA} lacks the spaces, which {kind} data need.")
    row_bytes = sum(math.prod(leaf.shape) for _, leaf in spaces.innermost(spec.observation_space)[0])
    for index in range(count):
        with blamed(folder / str(index)):
            stored = arrow.dataset(folder / str(index), format=kind, ignore_prefixes=["_", ".", _METADATA])
            options.spend(stored.count_rows() * row_bytes)
            table = stored.to_table()
            options.spend(max(table.nbytes - len(table) * row_bytes, 0))
            columns = {name: _arrays(table[name].combine_chunks(), None) for name in table.column_names}
            for name, space in (("observations", spec.observation_space), ("actions", spec.action_space)):
                columns[name] = _nested(columns[name], space)
            for name in _COLUMNS.values():
                columns[name] = columns[name] if name == "observations" else rows(columns[name], slice(-1))
            episode = _episode(columns, spec, options)
        yield episode


def _arrays(column: Any, metadata: dict[bytes, bytes] | None) -> PyTree:
    if hasattr(column, "field"):
        return {field.name: _arrays(column.field(field.name), field.metadata) for field in column.type}
    if not hasattr(column.type, "list_size"):
        return column.to_numpy(zero_copy_only=False)
    shape = [int(size) for size in (metadata or {b"shape": b"-1"})[b"shape"].split(b",") if size]
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def _nested(column: PyTree, space: Any) -> PyTree:
    if isinstance(space, Dict):
        return {key: _nested(column[key], part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(column[str(index)], part) for index, part in enumerate(space))
    return column if column.dtype == object else column.reshape(len(column), *space.shape)


def _episode(columns: dict[str, PyTree], spec: Spec | None, options: Options) -> Episode:
    fields = {ours: columns[theirs] for ours, theirs in _COLUMNS.items()}
    for name in ("rewards", "terminated", "truncated"):
        fields[name] = host_arrays.copied(_COLUMNS[name], fields[name], (len(fields[name]),), "an episode")
    for name, space in (("obs", spec.observation_space), ("actions", spec.action_space)) if spec else ():
        parts = spaces.unpack(_COLUMNS[name], space, fields[name])
        fields[name] = spaces.innermost(space)[1].unflatten(_decoded(*part, options) for part in parts)
    length = len(fields["rewards"])
    return Episode(**fields, info=fitting(columns.get("infos"), (length, length + 1)))


def _decoded(name: str, space: Any, column: np.ndarray, options: Options) -> np.ndarray:
    """Minari stores large images as JPEG."""
    if len(space.shape) < 2 or column.ndim > 2 or space.dtype != np.uint8:
        return (
            column
            if column.shape[1:] == space.shape
            else host_arrays.copied(name, column, (len(column), *space.shape), space)
        )
    images = extras.load("PIL.Image", extra="data")
    options.spend(len(column) * math.prod(space.shape))
    frames = np.empty((len(column), *space.shape), np.uint8)
    for index, encoded in enumerate(column):
        with images.open(io.BytesIO(bytes(encoded)), formats=["JPEG"]) as image:
            if image.size != space.shape[1::-1]:
                raise ValueError(f"{name} has an image of size {image.size}, but its space is {space}.")
            frames[index] = np.asarray(image).reshape(space.shape)
    return frames

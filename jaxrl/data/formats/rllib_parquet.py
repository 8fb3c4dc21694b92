"""The Parquet files that RLlib writes through Ray Data, as batches of plain values.

A row is a chunk of an episode packed with msgpack, or one step, or a whole batch of the old API stack.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.data.formats import arrow, pickles
from jaxrl.data.formats.columns import STEP_COLUMNS
from jaxrl.data.formats.reading import Options, blamed
from jaxrl.system import extras

if TYPE_CHECKING:
    import pyarrow as pa

_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_PICKLED = "ray.data.arrow_pickled_object"


def holds(names: list[str]) -> bool:
    return names == ["item"] or "new_obs" in names or "policy_batches" in names


def batches(path: Path, options: Options) -> Iterator[tuple[tuple[object, ...], dict[str, PyTree]]]:
    """Each batch with its place, in the form of a line of RLlib's JSON."""
    with blamed(path):
        columns = _columns(path, options)
    if list(columns) == ["item"]:
        for number, item in enumerate(columns["item"], 1):
            with blamed(path, f"row {number}"):
                batch = _episode_chunk(item)
            yield (path, f"row {number}"), batch
    elif "type" in columns:
        for number, cells in enumerate(zip(*columns.values(), strict=True), 1):
            yield (path, f"row {number}"), dict(zip(columns, cells, strict=True))
    else:
        yield (path,), columns | {"type": "SampleBatch"}


def _columns(path: Path, options: Options) -> dict[str, list[PyTree]]:
    table = arrow.read_parquet(path, options)
    columns = {}
    for field in table.schema:
        with blamed(path, f"column {field.name!r}"):
            try:
                columns[field.name] = [
                    cell for chunk in table[field.name].chunks for cell in _cells(chunk, field, options)
                ]
            except ValueError:  # Such as an info that holds other objects.
                if field.name in STEP_COLUMNS:
                    raise
    return columns


def _cells(column: "pa.Array", field: "pa.Field", options: Options) -> list[PyTree]:
    """An Arrow array's values. Ray's own types are read from their storage, since Ray would unpickle them."""
    types = extras.load("pyarrow.types", extra="data")
    kind, parameters = ((field.metadata or {}).get(b"ARROW:extension:" + key, b"") for key in (b"name", b"metadata"))
    if hasattr(column, "storage"):  # Ray is imported, and has registered its types.
        kind, column = column.type.extension_name.encode(), column.storage
        parameters = field.type.__arrow_ext_serialize__() if kind.decode() in _TENSORS else b""
    if kind.decode() == _PICKLED:
        return [pickles.load_arrays(cell, options) for cell in column.to_pylist()]
    if kind.decode() in _TENSORS:
        is_pickled = parameters.startswith(pickles.MAGIC)
        shape = pickles.load_arrays(parameters, options) if is_pickled else json.loads(parameters)
        return list(column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *shape))
    if types.is_struct(column.type):
        parts = {part.name: _cells(column.field(part.name), part, options) for part in column.type}
        is_there = column.is_valid().to_pylist()
        return [{key: parts[key][row] for key in parts} if is_there[row] else None for row in range(len(column))]
    if hasattr(column.type, "value_field"):
        values = _cells(column.flatten(), column.type.value_field, options)
        lengths = column.value_lengths().fill_null(0).to_pylist()
        return [values[stop - length : stop] for length, stop in zip(lengths, np.cumsum(lengths), strict=True)]
    if types.is_dictionary(column.type):
        return _cells(column.dictionary_decode(), field, options)
    if types.is_nested(column.type):
        raise ValueError(f"its type {column.type} is not read.")
    is_float = types.is_floating(column.type)  # Python's floats would double the size of float32.
    return list(column.to_numpy(zero_copy_only=False)) if is_float else column.to_pylist()


def _episode_chunk(item: bytes) -> dict[str, PyTree]:
    """From the state of a `SingleAgentEpisode`."""
    state = extras.load("msgpack", extra="data").unpackb(item, object_hook=_decode_array, strict_map_key=False)
    obs, actions, rewards, infos = (_rows(state[name]) for name in ("observations", "actions", "rewards", "infos"))
    size = len(rewards)
    is_last = [t == size - 1 for t in range(size)]
    outputs = {name: _rows(buffer) for name, buffer in (state["extra_model_outputs"] or {}).items() if buffer}
    return outputs | {
        "type": "SampleBatch",
        "obs": obs[:-1],
        "new_obs": obs[1:],
        "actions": actions,
        "rewards": rewards,
        "infos": infos[1:],
        "terminateds": [last and bool(state["is_terminated"]) for last in is_last],
        "truncateds": [last and bool(state["is_truncated"]) for last in is_last],
        "eps_id": [state["id_"]] * size,
        "t": [state["t_started"] + t for t in range(size)],
    }


def _rows(buffer: dict[str, PyTree]) -> list[PyTree]:
    """A buffer's values, less the lookback, which repeats the end of the chunk before."""
    data = buffer["data"]
    if buffer["finalized"]:  # A tree of arrays, in place of a list of trees.
        columns, structure = jax.tree.flatten(data)
        data = [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]
    return (data or [])[buffer["lookback"] :]


def _decode_array(table: dict[object, Any]) -> PyTree:
    """An array or a scalar as msgpack-numpy encodes it. That pickles object arrays, which are left out."""
    if b"nd" not in table:
        return table
    if table.get(b"kind"):
        return None
    return np.frombuffer(table[b"data"], table[b"type"]).reshape(table.get(b"shape", ()))

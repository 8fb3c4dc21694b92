"""RLlib's batches, as JSON lines or Parquet. A batch has several episodes, or a part of one."""

import codecs
import contextlib
import dataclasses
import itertools
import json
import re
import sys
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.steps import Steps, as_arrays
from jaxrl.core.types import PyTree, Table
from jaxrl.data.episodes import Dataset, Episode, concatenate, episode_of, follows, form_of, rows, runs_in
from jaxrl.data.formats import arrow, packed, rllib_parquet
from jaxrl.data.formats.columns import STEP_COLUMNS, columns_of, settle_flags
from jaxrl.data.formats.reading import USE_FROM_TABLE, DataError, Options, blamed, fitting, from_rows
from jaxrl.data.formats.time_limits import time_limit
from jaxrl.system import files

_NESTED = {"obs", "new_obs", "actions"}
_PLACES = ("eps_id", "agent_index", "t")
_IGNORED = {"type", "infos", "unroll_id", "prev_actions", "prev_rewards", "agent_id", "module_id"}
_UUID = re.compile("[0-9a-f]{32}")  # The id of an episode in the current API stack.
_STEPS_IN_A_BATCH = 1024
_LINE_BYTES = 2**24


@dataclasses.dataclass
class _Chain:
    """The pieces of one episode."""

    pieces: list[Steps]
    is_vague: bool  # Its flag may be a time limit.
    name: str  # Its id, if that is text.
    folder: Path
    length: int = 0


def read(paths: list[Path], options: Options) -> Dataset:
    chains: list[_Chain] = []
    running: dict[Hashable, _Chain] = {}
    first_form: Table = {}
    policies: set[Any] = set()
    for place, policy, table in _batches(paths, options):
        policies.add(policy)
        if policy is not None and options.policy_id not in (None, policy):
            continue
        with blamed(*place):
            steps, places, is_vague = _steps(place, table, options, first_form)
            if not len(steps):
                continue
            form = form_of(steps.obs, steps.actions, steps.rewards)
            if odd := [name for name in form if form[name] != (first_form := first_form or form)[name]]:
                advice = "; choose one policy with policy_id=" * (len(policies) > 1)
                raise ValueError(
                    f"column {odd[0]!r} has rows like {form[odd[0]]}, but had {first_form[odd[0]]}{advice}."
                )

        cuts = (np.diff(places["eps_id"]) != 0) | (np.diff(places["agent_index"]) != 0) | (places["t"][1:] == 0)
        start = 0
        for piece in runs_in(steps, cuts):
            key, begins = (policy, places["eps_id"][start], places["agent_index"][start]), places["t"][start] == 0
            chain = running.pop(key, None)
            if chain is None or begins or not follows(chain.pieces[-1][-1:].next_obs, piece[:1].obs)[0]:
                name = str(table["eps_id"][start]) if isinstance(table.get("eps_id"), list) else ""
                chains.append(chain := _Chain(pieces=[], is_vague=is_vague, name=name, folder=place[0].parent))
            start += len(piece)
            chain.pieces.append(piece)
            chain.length = max(chain.length + len(piece), places["t"][start - 1] + 1)
            if not piece.terminated[-1] and not piece.truncated[-1]:
                running[key] = chain

    if options.policy_id is not None and policies - {None} and options.policy_id not in policies:
        raise DataError(f"{paths[0]}: there is no policy {options.policy_id!r}, only {sorted(policies - {None})}.")
    with blamed(paths[0]):
        vague = [chain for chain in chains if chain.is_vague]
        is_flagged = np.array([chain.pieces[-1].terminated[-1] for chain in vague], bool)
        limit = time_limit(np.array([chain.length for chain in vague], int), is_flagged, options)
        episodes = [_episode(chain, limit) for chain in chains]
    return Dataset(_without_repeats(episodes, chains))


def write(path: Path, data: Dataset) -> None:
    """An episode to a line, or to several if it is large. Observations are compressed, as RLlib's are."""
    with files.replacing(path) as file:
        for index in range(len(data)):
            whole = data[index : index + 1].flatten()
            length = max(_LINE_BYTES * len(whole) // sum(leaf.nbytes for leaf in jax.tree.leaves(whole)), 1)
            for start in range(0, len(whole), length):
                file.write(json.dumps(_line(whole[start : start + length], index, start)) + "\n")


def _line(steps: Steps, index: int, start: int) -> Table:
    size = len(steps)
    line = {"type": "SampleBatch", "obs": packed.pack(steps.obs), "new_obs": packed.pack(steps.next_obs)}
    columns = {"actions": steps.actions, "rewards": steps.rewards, "terminateds": steps.terminated}
    columns |= {"truncateds": steps.truncated, "eps_id": np.full(size, index), "t": start + np.arange(size)}
    for name, column in columns.items():
        if column is not None:
            line[name] = column.tolist() if isinstance(column, np.ndarray) else packed.pack(column)
    if isinstance(steps.info, dict):
        line["infos"] = [jax.tree.map(lambda leaf: leaf.tolist(), rows(steps.info, t)) for t in range(size)]  # type: ignore[assignment]
    return line


def _without_repeats(episodes: list[Episode], chains: list[_Chain]) -> list[Episode]:
    """Without `output_max_rows_per_file`, each of RLlib's folders repeats the one before, and goes on from there."""
    kept: list[Episode] = []
    seen: dict[str, tuple[int, Path]] = {}
    for episode, chain in zip(episodes, chains, strict=True):
        index, folder = seen.get(chain.name, (len(kept), chain.folder))
        if folder != chain.folder and _start_alike(episode, kept[index]):
            kept[index] = max(kept[index], episode, key=len)
            continue
        if _UUID.fullmatch(chain.name):
            seen.setdefault(chain.name, (len(kept), chain.folder))
        kept.append(episode)
    return kept


def _start_alike(first: Episode, second: Episode) -> bool:
    shared = slice(min(len(first), len(second)))
    ours, theirs = (rows((each.obs, each.actions, each.rewards), shared) for each in (first, second))
    return bool(follows(ours, theirs).all())


def _batches(paths: list[Path], options: Options) -> Iterator[tuple[tuple[Any, ...], str | None, Table]]:
    """For each policy's batch in each line or row: its place, the policy and its columns."""
    for path in paths:
        with blamed(path), open(path, "rb") as file:
            is_parquet = file.read(4) == arrow.PARQUET_MAGIC
        for place, line in rllib_parquet.batches(path, options) if is_parquet else _json_batches(path, options):
            with blamed(*place):
                if isinstance(line, dict) and list(line) == ["value"]:  # From older versions of Ray Data.
                    line = line["value"]
                if not isinstance(line, dict) or line.get("type") not in ("SampleBatch", "MultiAgentBatch"):
                    raise ValueError("column 'type' must be SampleBatch or MultiAgentBatch.")
                tables = {None: line} if line["type"] == "SampleBatch" else dict(line["policy_batches"].items())
            for policy, table in tables.items():
                if table is not None:  # Ray Data gives every row the policies of all.
                    yield place if policy is None else (*place, f"policy {policy!r}"), policy, table


def _json_batches(path: Path, options: Options) -> Iterator[tuple[tuple[object, ...], Any]]:
    """The lines. Those that are one step each, as the current API stack writes them, are gathered into batches."""

    def step_columns(entry: tuple[object, object]) -> list[str] | None:
        line = entry[1]
        if isinstance(line, dict) and "type" not in line and isinstance(line.get("rewards"), int | float):
            return sorted(line)
        return None

    for names, entries in itertools.groupby(_lines(path, options), step_columns):
        if names is None:
            yield from entries
            continue
        while steps := list(itertools.islice(entries, _STEPS_IN_A_BATCH)):
            table = {name: [line[name] for _, line in steps] for name in names}
            yield (path, f"{steps[0][0][1]} to {steps[-1][0][1]}"), table | {"type": "SampleBatch"}


def _lines(path: Path, options: Options) -> Iterator[tuple[tuple[object, ...], Any]]:
    with blamed(path):
        with open(path, "rb") as raw:
            is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # A byte that is not text then fails, or not, within its own line.
        with open(path, encoding="utf-16" if is_wide else "utf-8", errors="replace") as file:
            # One character more than is left, so that a line of any length is refused before it is in memory.
            lines = iter(lambda: file.readline(min(options.max_bytes - options.spent + 1, sys.maxsize)), "")
            for number, text in enumerate(lines, 1):
                with blamed(path, f"line {number}"):
                    options.spend(len(text))
                if not (stripped := text.strip("\ufeff \t\n")):
                    continue
                try:
                    line = json.loads(stripped)
                except (json.JSONDecodeError, RecursionError) as error:
                    is_cut = (
                        isinstance(error, json.JSONDecodeError) and stripped.startswith("{") and not text.endswith("\n")
                    )
                    if is_cut:
                        warnings.warn(
                            f"{path}, line {number}: the last line is cut off, so it is left out.", stacklevel=6
                        )
                        return
                    problem = f"it is not a line of JSON ({getattr(error, 'msg', error)})"
                    if not stripped.startswith(("{", "[")):
                        problem += f" but {stripped[:200]!r}; if this is a table, {USE_FROM_TABLE}"
                    raise DataError(f"{path}, line {number}: {problem}.") from None
                yield (path, f"line {number}"), line


def _steps(place: tuple[object, ...], table: Table, options: Options, form: Table) -> tuple[Steps, Table, bool]:
    """The steps, where they belong, and whether their flag may be a time limit. `form` is that of earlier lines."""
    decoded, others = {}, {}
    for name, value in table.items():
        if name in STEP_COLUMNS or name in _PLACES:
            with blamed(*place, f"column {name!r}"):
                if name in _NESTED and isinstance(value, list) and all(isinstance(row, str) for row in value):
                    decoded[name] = [packed.unpack(row, options) for row in value]
                else:
                    decoded[name] = packed.unpack(value, options) if isinstance(value, str) else value
        elif name not in _IGNORED and isinstance(value, list):
            others[name] = value
    if "new_obs" not in decoded:
        raise ValueError("column 'new_obs' is missing.")
    flags = (decoded.get(name) for name in ("terminateds", "dones"))
    size = next((len(column) for column in flags if isinstance(column, list | np.ndarray)), 0)
    for name in decoded.keys() & _NESTED:
        decoded[name] = _as_columns(decoded[name], size, form.get(name.removeprefix("new_")))

    columns = columns_of(decoded)
    is_vague, infos = settle_flags(columns), table.get("infos")
    size = len(columns["terminated"])
    info = fitting({name: _column(value) for name, value in others.items()} | _infos(infos), (size,))
    if is_vague and isinstance(infos, list) and len(infos) == size:
        says_so = np.array([isinstance(row, dict) and row.get("TimeLimit.truncated") is True for row in infos], bool)
        columns["truncated"], columns["terminated"] = columns["terminated"] & says_so, columns["terminated"] & ~says_so
    return Steps(**columns, info=info), {name: _places(name, decoded.get(name), size) for name in _PLACES}, is_vague


def _as_columns(value: PyTree, size: int, form: PyTree) -> PyTree:
    """A list is rows, or a tuple of columns. If it could be both, the `form` of earlier batches decides."""
    columns = _with_tuples(value, size)
    if isinstance(value, list) and isinstance(form, tuple) and not isinstance(columns, tuple):
        columns = _with_tuples(tuple(value), size) or columns
    return value if columns is None else columns


def _with_tuples(value: object, size: int) -> PyTree:
    """Columns of `size` rows, or `None` if it is not that. JSON writes a tuple of them as a list."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and len(value) == size and (column := _column(value)) is not None:
        return column
    if not isinstance(value, list | tuple | dict) or not value:
        return None
    parts = [_with_tuples(part, size) for part in (value.values() if isinstance(value, dict) else value)]
    if any(part is None for part in parts):
        return None
    return dict(zip(value, parts, strict=True)) if isinstance(value, dict) else tuple(parts)


def _places(name: str, values: object, size: int) -> np.ndarray:
    if values is None:
        return np.full(size, -1)
    if not isinstance(values, list | np.ndarray) or len(values) != size:
        raise ValueError(f"column {name!r} must have {size} rows, as column 'obs' has.")
    if name == "t":
        return as_arrays("column 't'", values).reshape(size)
    # Ids may be text, or too large for an array. They need only be equal across lines.
    return np.array([hash(str(value)) >> 1 for value in values], np.int64)


def _column(values: list[object]) -> PyTree:
    with contextlib.suppress(ValueError):
        return from_rows(values)
    return None


def _infos(infos: object) -> dict[str, PyTree]:
    """The keys that every step has."""
    if not isinstance(infos, list) or not infos or not all(isinstance(row, dict) for row in infos):
        return {}
    columns = {key: [row[key] for row in infos] for key in infos[0] if all(key in row for row in infos)}
    return {key: _infos(values) or _column(values) for key, values in columns.items()}


def _episode(chain: _Chain, limit: int | None) -> Episode:
    episode = episode_of(chain.pieces[0] if len(chain.pieces) == 1 else concatenate(chain.pieces))
    chain.pieces.clear()
    return dataclasses.replace(episode, terminated=False) if chain.is_vague and chain.length == limit else episode

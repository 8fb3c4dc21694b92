"""Which runs are seeds of one experiment, and what tells the experiments apart."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrl.agents import BUILT_IN

Table: TypeAlias = dict[str, Any]
_Difference: TypeAlias = tuple[tuple[str, ...], list[object]]  # A path into the settings, and each group's value there.

# These settings change nothing that is learned, or only its luck.
_INCIDENTAL = (
    "seed",
    "steps",
    "record",
    "format",
    "processes",
    "workers",
    "log_every",
    "eval_every",
    "eval_episodes",
    "checkpoint_every",
    "info_keys",
)
_OF_THE_TASK = ("task", "backend", "task_settings", "max_episode_steps", "drop_keys", "allow_empty_mask", "wrappers")
_OF_YOUR_OWN = ("environment", "attributes", "factory", "observation_space", "action_space")
_MOST_SETTINGS, _LONGEST_VALUE = 3, 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve:
    """A run's settings and history. `label` takes the place of its algorithm's name."""

    settings: Table
    history: dict[str, np.ndarray]
    label: str | None = None


def groups_of_seeds(curves: Sequence[Curve]) -> list[list[Curve]]:
    """Runs that differ only in their seeds. Two with one seed and other results must differ in something unrecorded."""
    groups: dict[tuple[str, int], list[Curve]] = collections.defaultdict(list)
    repeats: dict[tuple[str, int], list[Curve]] = collections.defaultdict(list)
    # Runs from before attributes were recorded would look unlike their own later seeds.
    older = {_key(curve, attributes=None) for curve in curves if "attributes" not in curve.settings["record"]}
    for curve in curves:
        key = plain if (plain := _key(curve, attributes=None)) in older else _key(curve)
        earlier = repeats[key, curve.settings["seed"]]
        if not any(_same_history(curve, other) for other in earlier):
            groups[key, len(earlier)].append(curve)
            earlier.append(curve)
    return list(groups.values())


def labels_of(curves: Sequence[Curve]) -> list[str]:
    """For one run of each group, its algorithm and what sets it apart. No two are the same."""
    titles = [_title(curve) for curve in curves]
    words: list[list[str]] = [[] for _ in curves]
    is_named = all(curve.label is not None for curve in curves)
    if not is_named:  # These count between algorithms too.
        found = _needed(list(_differences([_environment(curve) for curve in curves])), [""] * len(curves))
        words = _words(found, len(curves))
    for title in dict.fromkeys(titles):
        peers = [index for index, other in enumerate(titles) if other == title]
        found = list(_differences([_agent(curves[index]) for index in peers]))
        if is_named:
            found = [*_differences([_environment(curves[index]) for index in peers]), *found]
        if is_named or len(found) > _MOST_SETTINGS:
            found = _needed(found, [str(words[index]) for index in peers])
        for index, own in zip(peers, _words(found, len(peers)), strict=True):
            words[index] += own
    labels = [", ".join([title, *dict.fromkeys(own)]) for title, own in zip(titles, words, strict=True)]
    return [
        label if labels.count(label) == 1 else f"{label} #{labels[: index + 1].count(label)}"
        for index, label in enumerate(labels)
    ]


def _key(curve: Curve, **replaced: object) -> str:
    return json.dumps([_title(curve), _environment(curve) | replaced, _agent(curve)], sort_keys=True)


def _same_history(first: Curve, second: Curve) -> bool:
    ours, theirs = first.history, second.history
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k], equal_nan=True) for k in ours)


def _title(curve: Curve) -> str:
    kind = curve.settings["algorithm"]
    if curve.label is not None:
        return curve.label
    return {cls.__name__.lower(): cls.__name__ for cls in BUILT_IN}.get(name := _shown(kind), name)


def _environment(curve: Curve) -> Table:
    settings, record = curve.settings, curve.settings["record"]
    found = {name: settings[name] for name in _OF_THE_TASK if name in settings}
    # A task's name says it all, unless its physics were replaced afterwards.
    found |= {name: record.get(name) for name in (("environment",) if "task" in settings else _OF_YOUR_OWN)}
    found["arguments"] = _arguments(record, ("factory", "environment"))
    # The rest of the data's fingerprint depends on the seed, which picks the validation share.
    return found | {"recorded_episodes": record.get("offline", {}).get("episodes")}


def _agent(curve: Curve) -> Table:
    found = {name: value for name, value in curve.settings.items() if name not in (*_INCIDENTAL, *_OF_THE_TASK)}
    record = curve.settings["record"]
    found |= {name: record.get(name) for name in ("horizon", "prefill")}
    return found | _init(record.get("init")) | {"arguments": _arguments(record, ("agent",))}


def _init(record: Table | None) -> Table:
    """Not which run the source was, since each seed may start from its own."""
    asked = record["asked"] if record else {}
    file = f" {os.path.basename(asked['path'])}" if str(asked.get("path")).endswith(".npz") else ""
    parts = {name: " ".join(map(str, asked.get(name, ()))) or None for name in ("skip", "freeze")}
    return {"init": record and record["source"] + file, "init_replay": asked.get("replay", False)} | parts


def _arguments(record: Table, owners: tuple[str, ...]) -> Table:
    """What the user's own functions hold."""
    return {where: held for where, held in record.get("arguments", {}).items() if where.startswith(owners)}


def _differences(values: list[Any], path: tuple[str, ...] = ()) -> Iterator[_Difference]:
    """Tables are compared key by key, unless they describe objects of different classes."""
    if all(value == values[0] for value in values):
        return
    if all(isinstance(value, dict) and value.get("class") == values[0].get("class") for value in values):
        for key in dict.fromkeys(key for value in values for key in value):
            yield from _differences([value.get(key) for value in values], path if key == "custom" else (*path, key))
    else:
        yield path, values


def _needed(differences: list[_Difference], known: list[str]) -> list[_Difference]:
    """Those that tell apart groups which `known`, and the differences before, do not."""
    needed = []
    for path, values in differences:
        finer = [f"{text} {_shown(value)}" for text, value in zip(known, values, strict=True)]
        if len(set(finer)) > len(set(known)):
            needed.append((path, values))
            known = finer
    return needed


def _words(differences: list[_Difference], count: int) -> list[list[str]]:
    """For each group, "name=value" for each difference. A name is the end of its path, if that is unique."""
    ends = [path[-1] for path, _ in differences]
    names = [path[-1] if ends.count(path[-1]) == 1 else ".".join(path[-2:]) for path, _ in differences]
    return [
        [f"{name}={_shown(values[index])}" for name, (_, values) in zip(names, differences, strict=True)]
        for index in range(count)
    ]


def _shown(value: object) -> str:
    while isinstance(value, dict) and (keys := [key for key in ("custom", "class", "function") if key in value]):
        value = value[keys[0]]
    if isinstance(value, float) and float(short := f"{value:.6g}") == np.float32(value):
        value = float(short)
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"

"""What a run's settings.json must hold for its folder to be read."""

from collections.abc import Mapping
from types import UnionType

from jaxrl.agents.common import registry
from jaxrl.agents.common.hyperparameters import settings_of
from jaxrl.core import checks
from jaxrl.envs import info, named_wrappers
from jaxrl.storage.run_config import Table, is_custom
from jaxrl.storage.space_json import read_space

_Kinds = Mapping[str, type | UnionType]

_ALWAYS: _Kinds = {"algorithm": str | dict, "num_envs": int, "seed": int, "steps": int, "record": dict}
_WITH_A_TASK: _Kinds = {"task": str, "backend": str, "max_episode_steps": int | None, "task_settings": dict}
_IN_THE_RECORD: _Kinds = {"observation_space": dict, "action_space": dict, "environment": object}
_MAYBE_IN_THE_RECORD: _Kinds = {"arguments": dict, "diverged": list, "init": dict}
_IN_INIT: _Kinds = {"source": str, "checksum": str, "replay_steps": int, "adopted": dict, "asked": dict}
_PARTS_IN_INIT = ("taken", "fresh", "frozen")


def check(saved: Table) -> None:
    """Raises a `ValueError` or a `TypeError` that names the key."""
    _check_kinds(saved, {**_ALWAYS, **(_WITH_A_TASK if saved.keys() & _WITH_A_TASK else {})}, "")
    record = saved["record"]
    optional = {name: kind for name, kind in _MAYBE_IN_THE_RECORD.items() if name in record}
    _check_kinds(record, {**_IN_THE_RECORD, **optional}, "record.")
    for name in saved.keys() & {"num_envs", "devices"}:
        checks.size(name, saved[name])
    named_wrappers.checked("wrappers", saved.get("wrappers", ()))
    info.checked_keys("info_keys", saved.get("info_keys", ()))
    if "diverged" in record and list(map(type, record["diverged"])) != [str, int]:
        raise ValueError("record.diverged must be a quantity and a step.")
    if "init" in record:
        _check_kinds(record["init"], {**_IN_INIT, **dict.fromkeys(_PARTS_IN_INIT, list)}, "record.init.")
        if not all(isinstance(part, str) for name in _PARTS_IN_INIT for part in record["init"][name]):
            raise TypeError("record.init must name its parts in text.")
    for name in ("observation_space", "action_space"):
        try:
            read_space(record[name])
        except (AssertionError, AttributeError, LookupError, MemoryError, OverflowError, TypeError, ValueError):
            raise ValueError(f"record.{name} is not a space.") from None
    if not is_custom(saved["algorithm"]) and (entry := registry.find(saved["algorithm"])):
        for name, declared in settings_of(entry.cls).items():
            if name in saved and not is_custom(saved[name]):
                declared.check(name, declared.read(name, saved[name]))


def _check_kinds(table: Table, kinds: _Kinds, prefix: str) -> None:
    if missing := [prefix + name for name in kinds if name not in table]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    for name, kind in kinds.items():
        if not isinstance(table[name], kind):
            raise TypeError(f"{prefix}{name} cannot be {table[name]!r:.60}.")

"""What a run's settings.json must hold for its folder to be read."""

from collections.abc import Mapping
from types import UnionType

from jaxrl.agents.common import registry
from jaxrl.agents.settings.hyperparameters import settings_of
from jaxrl.core import validate
from jaxrl.envs import info, named_wrappers
from jaxrl.interfaces.run_options import OPTIONS
from jaxrl.storage.fingerprint import Table, is_custom
from jaxrl.storage.run_config import STORED_OPTIONS
from jaxrl.storage.space_json import read_space

_Kinds = Mapping[str, type | UnionType]

_ALWAYS: _Kinds = {**dict.fromkeys(STORED_OPTIONS, object), "algorithm": str | dict, "seed": int, "steps": int}
_WITH_A_TASK: _Kinds = {
    **{"task": str, "backend": str, "max_episode_steps": int | None, "task_settings": dict, "processes": int},
    **{"drop_keys": list, "allow_empty_mask": bool, "wrappers": list},
}
_OF_AN_ENV: _Kinds = {
    **{"observation_space": dict, "action_space": dict, "environment": object},
    **{"factory": dict | None, "attributes": dict | None, "arguments": dict, "code": dict},
}
_IN_THE_CODE: _Kinds = {"python": str | None, "definitions": dict, "values": dict}
_MAYBE_IN_THE_RECORD: _Kinds = {
    "stretched_at": int,
    "evaluation": dict,
    "offline": dict,
    "prefill": dict,
    "diverged": list,
    "init": dict,
}
_IN_INIT: _Kinds = {"source": str, "checksum": str, "replay_steps": int, "adopted": dict, "asked": dict}
_PARTS_IN_INIT = ("taken", "fresh", "frozen")


def check(saved: Table) -> None:
    """Raises a `ValueError` or a `TypeError` that names the key."""
    _check_env(saved, "")
    _check_kinds(saved, _ALWAYS, "")
    record = saved["record"]
    optional = {name: kind for name, kind in _MAYBE_IN_THE_RECORD.items() if name in record}
    _check_kinds(record, {"horizon": int, "versions": dict, **optional}, "record.")
    for name in STORED_OPTIONS:
        if saved[name] is not None and (check_option := OPTIONS[name].check):
            check_option(name, saved[name])
    info.check_keys("info_keys", saved["info_keys"] or ())
    if "evaluation" in record:
        _check_env(record["evaluation"], "record.evaluation.")
    if "diverged" in record and list(map(type, record["diverged"])) != [str, int]:
        raise ValueError("record.diverged must be a quantity and a step.")
    if "init" in record:
        _check_kinds(record["init"], {**_IN_INIT, **dict.fromkeys(_PARTS_IN_INIT, list)}, "record.init.")
        if not all(isinstance(part, str) for name in _PARTS_IN_INIT for part in record["init"][name]):
            raise TypeError("record.init must name its parts in text.")
    if isinstance(saved["algorithm"], dict):
        _check_kinds(saved["algorithm"], {"custom": object}, "algorithm.")
    elif entry := registry.find(saved["algorithm"]):
        for name, declared in settings_of(entry.cls).items():
            if name in saved and not is_custom(saved[name]):
                declared.check(name, declared.read(name, saved[name]))


def _check_env(table: Table, prefix: str) -> None:
    _check_kinds(table, {"record": dict}, prefix)
    _check_kinds(table, {"num_envs": int, **(_WITH_A_TASK if table.keys() & _WITH_A_TASK else {})}, prefix)
    _check_kinds(record := table["record"], _OF_AN_ENV, f"{prefix}record.")
    _check_kinds(record["code"], _IN_THE_CODE, f"{prefix}record.code.")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in record["code"]["definitions"].values()):
        raise ValueError(f"{prefix}record.code.definitions must have two hashes for each name.")
    validate.size("num_envs", table["num_envs"])
    named_wrappers.check("wrappers", table.get("wrappers", ()))
    for name in ("observation_space", "action_space"):
        try:
            read_space(record[name])
        except (AssertionError, AttributeError, LookupError, MemoryError, OverflowError, TypeError, ValueError):
            raise ValueError(f"{prefix}record.{name} is not a space.") from None


def _check_kinds(table: Table, kinds: _Kinds, prefix: str) -> None:
    if missing := [prefix + name for name in kinds if name not in table]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    for name, kind in kinds.items():
        if not isinstance(table[name], kind):
            raise TypeError(f"{prefix}{name} cannot be {table[name]!r:.60}.")

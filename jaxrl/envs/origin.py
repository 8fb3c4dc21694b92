"""How `make` was called, so that a run's folder can say how to make the environment again."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from jaxrl.core.plain_types import Table

Keys: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    """All origins are equal, so that new physics do not compile again."""

    name: str
    backend: str
    max_episode_steps: int | None
    processes: int
    settings: Table
    drop_keys: Keys = ()
    allow_empty_mask: bool = False
    wrappers: tuple[Table, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


def check_keys(name: str, value: object) -> Keys:
    """One key or several, in an order that does not depend on how they were given."""
    keys = (value,) if isinstance(value, str) else value
    if not isinstance(keys, Sequence) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"{name} must be a key or a list of keys, such as ['mission'], but is {value!r}.")
    return tuple(sorted(set(keys)))


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, but is {value!r}.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    """What an environment is made of, so that a run's folder can notice a change.

    Attributes:
        task: What may hold the user's code and its arguments.
        description: What tells it from other environments with the same spaces.
        code: Further classes and functions.
        factories: The user's own; none if `make` made it. So too `attributes`.
        has_workers: Whether other processes import its code.
    """

    task: object = None
    description: object = None
    code: tuple[object, ...] = ()
    factories: tuple[object, ...] = ()
    attributes: dict[str, object] = dataclasses.field(default_factory=dict)
    has_workers: bool = False

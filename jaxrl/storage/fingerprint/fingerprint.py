"""The user's code in a run: its definitions, the values that they read, and the arguments that it is given."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Self

from jaxrl.envs.origin import Definition
from jaxrl.envs.registry import Env
from jaxrl.storage.fingerprint import arguments
from jaxrl.storage.fingerprint.describing import Json, Table
from jaxrl.storage.fingerprint.reachable import Reachable, file_digests

_MOST_NAMES = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Definitions and values are kept as hashes, since they may hold secrets.

    Attributes:
        python: The version that compiled the definitions; `None` if they were not recorded.
        definitions: By name, the hashes of a function's or a class's syntax tree and of its bytecode.
        values: By name, those of the globals, class attributes, defaults and closures that the functions read.
        arguments: The plain arguments of factories and of other functions that were passed in, by where they are.
        files: Those of the definitions, for messages. They are not stored, so code may move.
    """

    python: str | None
    definitions: Mapping[str, Sequence[str | None]]
    values: Mapping[str, str]
    arguments: Mapping[str, Json]
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, env: Env | None, *, has_workers: bool = False, **others: object) -> Self:
        """Of an environment, and of an agent or anything else that may hold code."""
        made_of = Definition() if env is None else env._definition()
        parts, code = others | {"environment": made_of.task}, made_of.code
        reachable = Reachable(*code, parts)
        # Workers import the environment's modules as they are on the disk, and not as this process has them.
        on_disk = (
            file_digests(Reachable(*code, parts["environment"]).modules) if has_workers or made_of.has_workers else {}
        )
        return cls(
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
            definitions=reachable.definitions,
            values=reachable.values(made_of.attributes) | on_disk,
            arguments=arguments.record(parts, made_of.factories),
            files=reachable.files,
        )

    @classmethod
    def from_record(cls, record: Table) -> Self:
        code = {name: record["code"][name] for name in ("python", "definitions", "values")}
        return cls(**code, arguments=record["arguments"])

    def record(self) -> Table:
        code = {"python": self.python, "definitions": self.definitions, "values": self.values}
        return {"arguments": self.arguments, "code": code}

    def changes(self, given: Self) -> list[str]:
        """What differs in `given`, in words."""
        found = arguments.changes(self.arguments, given.arguments)
        if found:
            return found
        names = self.edited_definitions(given)
        names = [f"{name} in {given.files[name]}" if name in given.files else name for name in names]
        names += [name for name, value in self.values.items() if given.values.get(name, value) != value]
        more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        return [f"{', '.join(names[:_MOST_NAMES])}{more} changed"] if names else []

    def edited_definitions(self, given: Self) -> list[str]:
        """None are known if either has no record of them."""
        names = {**self.definitions, **given.definitions} if self.python and given.python else {}
        return [name for name in names if not self._has_same(name, given)]

    def continued(self, given: Self) -> Self:
        """What to keep when `given` has no changes. A list that was empty at first may be a log, which has grown."""
        values = given.values if self.python is None else self.values
        return dataclasses.replace(given, values=values, arguments={**given.arguments, **self.arguments})

    def without_state(self, before: Self, after: Self) -> Self:
        """Less the values that changed between these two, during a run: they are state, such as a counter or a log."""
        state = {
            name for name, value in before.values.items() if after.values.get(name) != value and "module " not in name
        }
        return dataclasses.replace(self, values={name: x for name, x in self.values.items() if name not in state})

    def _has_same(self, name: str, given: Self) -> bool:
        if name not in self.definitions or name not in given.definitions:
            return False
        (syntax, bytecode), (new_syntax, new_bytecode) = self.definitions[name], given.definitions[name]
        return (syntax is not None and syntax == new_syntax) or (
            self.python == given.python and bytecode == new_bytecode
        )

"""What `init=` did."""

import dataclasses
from collections.abc import Mapping
from typing import Self

from jaxrl.core.types import PyTree
from jaxrl.messages import names


@dataclasses.dataclass(frozen=True, kw_only=True)
class InitReport:
    """What a run took from its `init=`. It prints as one line.

    Attributes:
        source: Its algorithm, or "policy".
        taken: The parts that came from it, by the names that `Init` takes.
        fresh: The parts that began anew.
        replay_steps: How many steps came from its replay.
        adopted: The agent's settings that were changed to the source's.
    """

    source: str
    taken: tuple[str, ...]
    fresh: tuple[str, ...]
    frozen: tuple[str, ...]
    replay_steps: int
    adopted: dict[str, str | bool]

    @classmethod
    def _read(cls, record: Mapping[str, PyTree]) -> Self:
        values = {field.name: record[field.name] for field in dataclasses.fields(cls)}
        values.update({name: tuple(record[name]) for name in ("taken", "fresh", "frozen")})
        return cls(**values)

    def __str__(self) -> str:
        taken = [f"replay ({self.replay_steps:,} steps)" if part == "replay" else part for part in self.taken]
        adopted = [f"{name}={value}" for name, value in self.adopted.items()]
        lists = {"took": taken, "fresh:": self.fresh, "frozen:": self.frozen, "set": adopted}
        told = "; ".join(f"{title} {', '.join(parts)}" for title, parts in lists.items() if parts)
        return names.printable(f"from {self.source}: {told}")

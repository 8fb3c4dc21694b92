"""How `make` was called, so that a run's folder can say how to make the environment again."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    """All origins are equal, so that new physics do not compile again."""

    name: str
    backend: str
    max_episode_steps: int | None
    processes: int
    settings: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

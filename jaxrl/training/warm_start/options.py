"""`Init`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TypeAlias

from jaxrl.interfaces.protocols import Policy
from jaxrl.training.results import Result

InitSource: TypeAlias = Result | Policy | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Init:
    """`init=`, with options. A part is named as in "critic" or "actor/mlp/Dense_0", and a `*` stands for any word.

    Attributes:
        source: A result, a run's folder, a policy, or a folder's `best.npz` or `policy.npz`.
        replay: Take the newest steps of the source's replay that fit.
        skip: Parts to leave fresh, such as "actor/head", "optimizer" or "normalizers".
        freeze: Parts of the networks, or of the "normalizers", that the run does not change.
    """

    source: InitSource
    _: dataclasses.KW_ONLY
    replay: bool = False
    skip: Sequence[str] = ()
    freeze: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.replay, bool):
            raise TypeError(f"replay must be True or False, but is {self.replay!r:.60}.")
        for name in ("skip", "freeze"):
            parts = (value,) if isinstance(value := getattr(self, name), str) else value
            if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
                raise TypeError(f"{name} must be a list of names, such as ['actor/mlp'], but is {value!r:.60}.")
            object.__setattr__(self, name, tuple(part.strip("/") for part in parts))

"""What an instance of a Python environment shows of how it was made."""

import contextlib
import copy
import dataclasses
import enum
import inspect
import os
from collections.abc import Iterable

import numpy as np

_DATA = str | int | float | tuple | dict | enum.Enum | os.PathLike | np.generic | np.ndarray


def constructor_attributes(layers: Iterable[object]) -> dict[str, object]:
    """The attributes of an environment and its wrappers that are named after their constructors' parameters."""
    found: dict[str, object] = {}
    for layer in layers:
        with contextlib.suppress(TypeError, ValueError):  # An extension's class has no signature, or no `vars`.
            for name in inspect.signature(type(layer).__init__).parameters:
                value = vars(layer).get(name, vars(layer).get(f"_{name}"))
                if "seed" not in name and (isinstance(value, _DATA) or dataclasses.is_dataclass(value)):
                    found[name] = copy.copy(value)
    return found

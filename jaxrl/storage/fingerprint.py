"""Any object as JSON, so that a change to it can be noticed."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxrl.core.spaces import Spec
from jaxrl.networks.torsos import Module
from jaxrl.schedules import ByStep

_LONGEST_ARRAY = 16
_STEPS = [0, *(10**power for power in range(9))]
_LIBRARIES = ("flax", "jax", "optax")


def describe(value: Any) -> Any:
    """Data is given in full or by its hash. Code is given by its name and `numbers_held`, and no more."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        return describe(array.tolist()) if array.size <= _LONGEST_ARRAY else hashlib.sha256(array.tobytes()).hexdigest()
    if value is None or isinstance(value, str | int | float):
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value
    if isinstance(value, Space | enum.Enum | os.PathLike | np.dtype | range | bytes | complex):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=str)
    if isinstance(value, Mapping):
        return {str(key): describe(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [describe(part) for part in value]
    if isinstance(value, ByStep):  # Rounded, since the last digits may differ between machines.
        rates = (np.asarray(value.schedule(jnp.int32(step))) for step in _STEPS)
        return {"class": "ByStep", "rates": [f"{rate:.3e}" for rate in rates]}
    if isinstance(value, functools.partial):
        return describe({"function": value.func, "arguments": value.args} | value.keywords)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {"class": type(value).__name__} | describe(fields_of(value))
    name = getattr(value, "__name__", type(value).__name__)
    return {"function": name} | numbers if (numbers := numbers_held(value)) else name


def fields_of(value: object) -> dict[str, object]:
    """Those that tell one instance of a dataclass from another; none for anything else."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    names = [field.name for field in dataclasses.fields(value)]
    names = [name for name in names if not (isinstance(value, Module) and name == "parent")]
    return {name: part for name in names if not isinstance(part := getattr(value, name, None), Spec)}


def with_newer_fields(described: Any, value: object) -> Any:
    """An older description of something like `value`, with the fields that it lacks at their defaults."""
    if isinstance(described, list) and isinstance(value, list | tuple) and len(described) == len(value):
        return list(map(with_newer_fields, described, value))
    if not isinstance(described, dict) or described.get("class") != type(value).__name__:
        return described
    parts, fields = fields_of(value), getattr(value, "__dataclass_fields__", {})
    defaults = {
        name: describe(fields[name].default) for name in parts if fields[name].default is not dataclasses.MISSING
    }
    return defaults | {name: with_newer_fields(part, parts.get(name)) for name, part in described.items()}


def numbers_held(function: Any) -> dict[str, Any]:
    """The numbers in a partial's arguments, or in the closure and defaults of a lambda or a nested function."""
    held: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        held = {str(place): value for place, value in enumerate(function.args)} | function.keywords
    # What these libraries' own functions hold may change with their versions.
    elif inspect.isfunction(function) and "<" in function.__qualname__ and _package(function) not in _LIBRARIES:
        held = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                held[name] = cell.cell_contents
    return {name: describe(value) for name, value in held.items() if isinstance(value, int | float | np.number)}


def _package(function: Any) -> str:
    return str(function.__module__).split(".")[0]


def differences(saved: Any, given: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(given, dict) and saved.get("class") == given.get("class"):
        for key in saved | given:
            yield from differences(saved.get(key), given.get(key), f"{name}.{key}" if name else key)
    elif saved != given:
        yield f"{name} is {saved!r} there, but {given!r} here"

"""Frozen, keyword-only dataclasses that are pytrees."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax

_MOST_NUMBERS_SHOWN = 32


def static(*, default: object = dataclasses.MISSING) -> Any:
    """Mark a record's field as part of the compiled program: it is not traced, and a new value compiles again."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(static, dataclasses.field))
class Record:
    """Subclass this to get a frozen, keyword-only dataclass that passes through `jit`, `vmap` and `scan`.

    Fields are pytree leaves unless they are marked with `static`. `__post_init__` runs when you build or
    `replace` a record, but not when JAX rebuilds one, since JAX fills the leaves with placeholders. A record
    with large arrays, such as a state or a policy, prints as a summary.

    Example:
        >>> class Spring(Record):
        ...     stiffness: float = 1.0
        ...     segments: int = static(default=4)
        >>> jax.tree.leaves(Spring().replace(stiffness=2.0))
        [2.0]
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
        _register(cls)

    def replace(self, **changes: object) -> Self:
        """A copy with the given fields changed."""
        record: Any = self
        return dataclasses.replace(record, **changes)

    def __repr__(self) -> str:
        record: Any = self
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(record) if field.repr}
        if sum(_sizes(self)) <= _MOST_NUMBERS_SHOWN:
            parts = [f"{name}={value!r}" for name, value in fields.items()]
        else:
            parts = [f"{name}={_summary(value)}" for name, value in fields.items() if value is not None]
        return f"{type(self).__qualname__}({', '.join(parts)})"


def _sizes(tree: object) -> list[int]:
    return [math.prod(leaf.shape) for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]


def _summary(value: object) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape") and hasattr(value, "ndim"):
        return f"{value.dtype}{list(value.shape)}"
    if sizes := _sizes(value):
        return f"<{type(value).__name__} of {sum(sizes):,} numbers>"
    text = repr(value)
    return text if len(text) <= 60 and text.isprintable() else f"<{type(value).__name__}>"


def _register(cls: Any) -> None:
    fields = dataclasses.fields(cls)
    statics = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in statics]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(record: Record) -> tuple[list[object], tuple[object, ...]]:
        return [getattr(record, name) for name in leaves], tuple(getattr(record, name) for name in statics)

    def flatten_with_keys(record: Record) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], tuple[object, ...]]:
        children, fixed = flatten(record)
        return list(zip(keys, children, strict=True)), fixed

    def unflatten(fixed: tuple[object, ...], children: Iterable[object]) -> Record:
        record = object.__new__(cls)
        record.__dict__.update(zip(leaves + statics, (*children, *fixed), strict=True))
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

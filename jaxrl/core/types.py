"""Type aliases."""

from typing import Any, TypeAlias

import jax

from jaxrl.core.plain_types import PyTree as PyTree, Table as Table

Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike
Key: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
Metrics: TypeAlias = dict[str, jax.Array]
# As in typeshed: `X | MaybeNone` is checked as an X, for what is None too seldom to make every user test for it.
MaybeNone: TypeAlias = Any
Device: TypeAlias = jax.Device

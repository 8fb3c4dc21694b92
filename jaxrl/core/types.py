"""Type aliases."""

from typing import Any, TypeAlias

import jax

Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike
Key: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, jax.Array]
Table: TypeAlias = dict[str, Any]  # Values of mixed types by name, as in a JSON object.
# As in typeshed: `X | MaybeNone` is checked as an X, for what is None too seldom to make every user test for it.
MaybeNone: TypeAlias = Any
Device: TypeAlias = jax.Device

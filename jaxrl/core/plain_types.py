"""Type aliases for the modules that import no JAX."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
Table: TypeAlias = dict[str, Any]  # Values of mixed types by name, as in a JSON object.

"""A counter that outlives 32-bit integers without needing JAX's 64-bit mode."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxrl.core import modes
from jaxrl.core.record import Record
from jaxrl.core.types import Array, ArrayLike


class Counter(Record):
    """An unsigned 64-bit count in two words."""

    high: Array
    low: Array

    @classmethod
    def of(cls, value: int) -> Self:
        high, low = divmod(value, 2**32)
        return cls(high=jnp.asarray(np.uint32(high)), low=jnp.asarray(np.uint32(low)))

    def add(self, amount: ArrayLike) -> Self:
        low = self.low + jnp.asarray(amount, jnp.uint32)
        return self.replace(high=self.high + (low < self.low).astype(jnp.uint32), low=low)

    def add_product(self, amount: Array, factor: int) -> Self:
        """Add `amount * factor`, which may not fit in one word."""
        total, word = self, amount.astype(jnp.uint32)
        for bit in (bit for bit in range(factor.bit_length()) if factor >> bit & 1):
            total = total.add(word << bit)
            total = total.replace(high=total.high + (word >> (32 - bit) if bit else 0))
        return total

    def approximate(self) -> Array:
        """The count as a float32, for use inside `jit`."""
        return self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)

    @modes.on_host()
    def exact(self) -> Any:
        """The count on the host: an int, or an int64 array for a vmapped counter."""
        value = (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)
        return value if value.ndim else int(value)

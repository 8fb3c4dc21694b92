"""A buffer of independent items."""

import jax.numpy as jnp

from jaxrl.core import validate
from jaxrl.core.types import Array, PyTree
from jaxrl.replay import storage
from jaxrl.replay.base import BaseBuffer, BufferState
from jaxrl.replay.ring import Ring


class Buffer(BaseBuffer):
    """Holds the latest `capacity` items, each of them any pytree. The first ids are 0, 1, 2.

    Example:
        >>> import jax
        >>> buffer = Buffer(capacity=100)
        >>> state = buffer.add(buffer.init({"x": 0.0}), {"x": jnp.array([7.0])})
        >>> buffer.sample(jax.random.key(0), state, batch_size=2).data
        {'x': Array([7., 7.], dtype=float32)}
    """

    def init(self, example: PyTree) -> BufferState:
        """An empty state for items with the shapes and dtypes of `example`."""
        ring = Ring.empty(lanes=1, length=self.capacity)
        return self._empty(storage.allocate(example, self.capacity), ring)

    def add(self, state: BufferState, items: PyTree) -> BufferState:
        """Add items with leaves [B, ...], in place of the oldest once the buffer is full."""
        (added,) = validate.leading_axes("items", items)
        ring = state.ring
        if added > ring.capacity:
            raise ValueError(f"cannot add {added} items at once to a buffer of capacity {ring.capacity}.")
        slots = ring.slots(ring.sizes + jnp.arange(added, dtype=jnp.int32)[:, None])[:, 0]
        return BufferState(
            storage=storage.write("items", state.storage, slots, items),
            ring=ring.advance(added=added, evicted=jnp.maximum(ring.sizes + added - ring.length, 0)),
            # Whatever is evicted is overwritten in the same step.
            sampler=self.sampler._admit(state.sampler, added=slots, evicted=slots[:0]),
        )

    def _read(self, state: BufferState, slots: Array, weights: Array) -> PyTree:
        return storage.read(state.storage, slots)

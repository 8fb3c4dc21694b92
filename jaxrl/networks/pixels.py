"""Scaling byte observations, such as pixels, to [0, 1].

Only the observation space says whether integers are bytes: a `uint8` board of zeros and ones is not. The library's
modules know no space, and may lie anywhere within a user's network, so a model tells them through a context.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box, Space

from jaxrl import spaces
from jaxrl.core.types import Array

_observed: contextvars.ContextVar[tuple[Space, ...]] = contextvars.ContextVar("observed", default=())


def is_bytes(space: Space) -> bool:
    """Whether an innermost space holds integers up to 255. Floats may be standardised, so their bounds say nothing."""
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.integer) and bool(np.all(space.high == 255))


@contextlib.contextmanager
def observing(space: Space | None) -> Iterator[None]:
    """Within this, `scaled` knows the bytes of this observation space."""
    token = _observed.set(() if space is None else tuple(part for _, part in spaces.innermost(space)[0]))
    try:
        yield
    finally:
        _observed.reset(token)


def to_unit(x: Array) -> Array:
    return x.astype(np.float32) / 255.0


def scaled(x: Array) -> Array:
    """A batch of observed bytes divided by 255, and any other input as it is."""
    parts = [part for part in _observed.get() if spaces.dtype_of(part) == x.dtype]
    parts = [part for part in parts if part.shape == x.shape[1:]] or parts  # It may have been reshaped.
    return to_unit(x) if any(map(is_bytes, parts)) else x

"""What the physical tasks share."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxrl.core.types import Array


def symmetric_box(*limits: float) -> Box:
    """The vectors whose elements lie within plus or minus these limits."""
    high = np.array(limits, np.float32)
    return Box(-high, high)


def wrap_angle(angle: Array) -> Array:
    """The same direction, from -pi to pi."""
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))

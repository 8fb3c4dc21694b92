"""Batches of observations for the check of an ONNX file: ordinary ones, edge cases and large ones."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from jaxrl import spaces

Leaf = Box | Discrete | MultiBinary | MultiDiscrete

ROWS = 32
_NO_BOUND, _LARGE = 1e9, (1e2, 1e4, 1e8)


def sample(rng: np.random.Generator, space: Leaf) -> np.ndarray:
    """`space.sample` would move the space's own generator on, and overflows where 3e38 stands for no bound."""
    shape, (low, high) = (ROWS, *(space.shape or ())), _bounds(space)
    is_bounded = (low > -_NO_BOUND) & (high < _NO_BOUND)
    margin = 0 if jnp.issubdtype(spaces.dtype_of(space), jnp.floating) else 0.5
    uniform = rng.uniform(np.where(is_bounded, low - margin, 0), np.where(is_bounded, high + margin, 0), shape)
    return _as_observations(space, np.where(is_bounded, uniform, np.clip(0, low, high) + 2 * rng.normal(size=shape)))


def sample_edges(rng: np.random.Generator, space: Leaf) -> np.ndarray:
    """All zeros, all lower bounds and all upper bounds; then mixtures of those with ordinary values."""
    ordinary = sample(rng, space)
    low, high = (np.where(abs(bound) < _NO_BOUND, bound, 0) for bound in _bounds(space))
    choices = rng.choice(4, ordinary.shape, p=[0.35, 0.15, 0.15, 0.35])
    choices[0], choices[1], choices[2] = 0, 1, 2
    return _as_observations(space, np.choose(choices, [0.0, low, high, ordinary]))


def sample_large(rng: np.random.Generator, space: Leaf) -> np.ndarray:
    """Ordinary values, and large ones of either sign as far as the bounds allow."""
    ordinary = sample(rng, space)
    sizes = np.resize(_LARGE, ROWS).reshape(ROWS, *[1] * (ordinary.ndim - 1))
    large = sizes * rng.uniform(-1, 1, ordinary.shape)
    return _as_observations(space, np.where(rng.random(ordinary.shape) < 0.7, large, ordinary))


def _bounds(space: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Within what the space's dtype in JAX holds."""
    if isinstance(space, MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    if isinstance(space, Discrete | MultiDiscrete):
        count = space.n if isinstance(space, Discrete) else space.nvec
        return np.asarray(space.start, float), np.asarray(space.start + count - 1, float)
    low, high = space.low.astype(float), space.high.astype(float)
    if jnp.issubdtype(dtype := spaces.dtype_of(space), jnp.integer):
        widest = max(jnp.iinfo(dtype).min, -(2**53)), min(jnp.iinfo(dtype).max, 2**53)
        return np.clip(low, *widest), np.clip(high, *widest)
    return low, high


def _as_observations(space: Leaf, values: np.ndarray) -> np.ndarray:
    low, high = _bounds(space)
    values = np.where(values < low, low, np.where(values > high, high, values))
    if not jnp.issubdtype(dtype := spaces.dtype_of(space), jnp.floating):
        return values.round().astype(dtype)
    return np.clip(values, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max)).astype(dtype)

"""Distributions over continuous actions."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays import floats, nan_unless
from jaxrl.core import modes, validate
from jaxrl.core.types import Array, ArrayLike, Key
from jaxrl.distributions.base import Distribution

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class _LocationScale(Distribution):
    loc: Array
    scale: Array

    def __post_init__(self) -> None:
        loc, scale = validate.same_shape(loc=self.loc, scale=self.scale)
        object.__setattr__(self, "loc", floats(loc))
        object.__setattr__(self, "scale", floats(scale))

    def kl(self, other: Self) -> Array:
        validate.same_shape(loc=self.loc, other_loc=other.loc)
        ratio, shift = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return (0.5 * (jnp.square(ratio) + jnp.square(shift) - 1.0) - jnp.log(ratio)).sum(-1)

    def _draw(self, key: Key) -> tuple[Array, Array]:
        """A draw of the normal distribution, and its log-density."""
        noise = jax.random.normal(key, self.loc.shape, self.loc.dtype)
        return self.loc + self.scale * noise, self._log_density(noise)

    def _log_density(self, standardized: Array) -> Array:
        return (-0.5 * jnp.square(standardized) - jnp.log(self.scale) - _HALF_LOG_2PI).sum(-1)


class Normal(_LocationScale):
    """Independent normal variables, with means `loc` and standard deviations `scale`, both [..., A]."""

    def sample(self, key: Key) -> Array:
        return self._draw(key)[0]

    def mode(self) -> Array:
        return self.loc

    def log_prob(self, value: ArrayLike) -> Array:
        loc, x = validate.same_shape(loc=self.loc, value=value)
        return self._log_density((x - loc) / self.scale)

    def entropy(self) -> Array:
        return (0.5 + _HALF_LOG_2PI + jnp.log(self.scale)).sum(-1)


class TanhNormal(_LocationScale):
    """tanh of a `Normal(loc, scale)`, so in (-1, 1) (Haarnoja et al., 2018). Its greedy action is tanh(loc).

    In float32, tanh reaches exactly 1 near 9 and cannot be undone there. `sample_and_log_prob` and
    `log_prob_before_tanh` stay exact, and `log_prob` scores an action at a bound as the nearest one inside.
    """

    def sample(self, key: Key) -> Array:
        return jnp.tanh(self._draw(key)[0])

    def mode(self) -> Array:
        return jnp.tanh(self.loc)

    def sample_and_log_prob(self, key: Key) -> tuple[Array, Array]:
        raw, log_density = self._draw(key)
        return jnp.tanh(raw), log_density - _log_slope(raw).sum(-1)

    def log_prob(self, value: ArrayLike) -> Array:
        action = floats(value)
        epsilon = float(jnp.finfo(action.dtype).eps)
        log_prob = self.log_prob_before_tanh(jnp.arctanh(jnp.clip(action, epsilon - 1.0, 1.0 - epsilon)))
        # The margin admits the rounding of an action that was scaled to other bounds and back.
        return nan_unless((jnp.abs(action) <= 1.0 + 1e-4).all(-1), log_prob)

    def log_prob_before_tanh(self, value: ArrayLike) -> Array:
        """The log-density of the action tanh(`value`)."""
        loc, raw = validate.same_shape(loc=self.loc, value=value)
        return self._log_density((raw - loc) / self.scale) - _log_slope(floats(raw)).sum(-1)

    @modes.numpy_promotion()
    def entropy(self) -> Array:
        """By Gauss-Hermite quadrature, as there is no closed form: within 1e-3 per element for scales up to 3."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(96)
        slopes = _log_slope(self.loc[..., None] + self.scale[..., None] * nodes)
        return Normal(loc=self.loc, scale=self.scale).entropy() + (slopes * (weights / weights.sum())).sum((-2, -1))


def _log_slope(x: Array) -> Array:
    """log(1 - tanh(x)^2), without the cancellation, and without log1p, which XLA does not vectorise on a CPU."""
    return 2.0 * (math.log(2.0) - jnp.abs(x) - jnp.log(1.0 + jnp.exp(-2.0 * jnp.abs(x))))

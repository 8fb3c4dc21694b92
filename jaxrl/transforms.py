"""Other scales and encodings of values, for targets whose size is not known beforehand."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from jaxrl import parallel
from jaxrl.arrays import floats
from jaxrl.core import modes, validate
from jaxrl.core.record import Record
from jaxrl.core.types import Array, ArrayLike, Scalar

__all__ = ["PopArt", "hl_gauss", "inverse_rescale", "rescale", "symexp", "symlog", "two_hot"]


def symlog(x: ArrayLike) -> Array:
    """sign(x) log(1 + |x|): the identity near 0, and a logarithm far from it.

    References:
        Hafner et al., Mastering Diverse Domains through World Models, 2023. https://arxiv.org/abs/2301.04104
    """
    sign, size = _sign_and_size(x)
    return sign * jnp.log1p(size)


def symexp(x: ArrayLike) -> Array:
    """sign(x) (exp|x| - 1), the inverse of `symlog`."""
    sign, size = _sign_and_size(x)
    return sign * jnp.expm1(size)


def rescale(x: ArrayLike, *, epsilon: Scalar = 1e-3) -> Array:
    """Signed hyperbolic value rescaling, h(x) = sign(x) (sqrt(|x| + 1) - 1) + epsilon x, as in R2D2.

    A network that predicts h(Q) has the target `rescale(r + discount * inverse_rescale(next_q))`.

    Example:
        >>> float(rescale(-8.0, epsilon=0.0))
        -2.0

    References:
        Pohlen et al., Observe and Look Further, 2018. https://arxiv.org/abs/1805.11593
    """
    validate.scalars(epsilon=epsilon)
    sign, size = _sign_and_size(x)
    return sign * size * (1 / (jnp.sqrt(size + 1) + 1) + epsilon)


def inverse_rescale(x: ArrayLike, *, epsilon: Scalar = 1e-3) -> Array:
    """The inverse of `rescale`."""
    validate.scalars(epsilon=epsilon)
    sign, size = _sign_and_size(x)
    # sqrt(|value| + 1) - 1. The usual form of this root subtracts nearly equal numbers, and loses half of the digits.
    root = 2 * size / (1 + 2 * epsilon + jnp.sqrt(jnp.square(1 + 2 * epsilon) + 4 * epsilon * size))
    return sign * root * (root + 2)


@modes.numpy_promotion()
def two_hot(*, values: ArrayLike, atoms: ArrayLike) -> Array:
    """[..., N] probabilities on the two atoms next to each value, whose mean is that value.

    Args:
        values: [...] One beyond the atoms counts as the nearest.
        atoms: [N] increasing; they need not be evenly spaced.

    Example:
        >>> two_hot(values=0.25, atoms=[0.0, 1.0, 2.0])
        Array([0.75, 0.25, 0.  ], dtype=float32)
    """
    z = _increasing("atoms", atoms)
    x = jnp.clip(floats(values), z[0], z[-1])[..., None]
    gaps = jnp.pad(jnp.diff(z), 1, constant_values=1)
    return jnp.maximum(1 - jnp.where(x < z, (z - x) / gaps[:-1], (x - z) / gaps[1:]), 0)


@modes.numpy_promotion()
def hl_gauss(*, values: ArrayLike, edges: ArrayLike, scale: Scalar) -> Array:
    """[..., N] the mass in each bin of a normal distribution round each value, truncated to the bins.

    Args:
        values: [...] One beyond the edges counts as the nearest.
        edges: [N + 1] increasing.
        scale: The standard deviation. 0.75 of a bin's width is usual.

    References:
        Farebrother et al., Stop Regressing, 2024. https://arxiv.org/abs/2403.03950
    """
    validate.scalars(scale=scale)
    scale = validate.number("scale", scale, low=0.0, above=True)
    z = _increasing("edges", edges)
    below = ndtr((z - jnp.clip(floats(values), z[0], z[-1])[..., None]) / scale)
    return jnp.diff(below) / (below[..., -1:] - below[..., :1])


class PopArt(Record):
    """Running statistics of value targets, for a network that predicts them standardised.

    `update` also rescales the network's last linear layer, so that its predictions in the targets' units stay as they
    were. The fields are numbers, or [K] for K outputs.

    References:
        van Hasselt et al., Learning values across many orders of magnitude, 2016. https://arxiv.org/abs/1602.07714
    """

    mean: Array
    variance: Array

    @classmethod
    def init(cls, shape: tuple[int, ...] = ()) -> Self:
        """With mean 0 and standard deviation 1."""
        return cls(mean=jnp.zeros(shape, jnp.float32), variance=jnp.ones(shape, jnp.float32))

    @property
    def scale(self) -> Array:
        """The standard deviation, but at least 1e-4."""
        return jnp.sqrt(jnp.maximum(self.variance, 1e-8))

    @modes.numpy_promotion()
    def normalize(self, values: ArrayLike) -> Array:
        """Targets as the network should predict them."""
        return (floats(values) - self.mean) / self.scale

    @modes.numpy_promotion()
    def unnormalize(self, outputs: ArrayLike) -> Array:
        """The network's outputs in the targets' units."""
        return floats(outputs) * self.scale + self.mean

    @modes.numpy_promotion()
    def update(self, *, targets: ArrayLike, kernel: Array, bias: Array, step_size: Scalar) -> tuple[Self, Array, Array]:
        """Move the first two moments toward a batch's, and give the last layer's new kernel and bias too.

        Args:
            targets: [B], or [B, K] for K outputs, in their own units.
            kernel: [D, K], with K = 1 for one output.
            bias: [K]
        """
        validate.scalars(step_size=step_size)
        step_size = validate.number("step_size", step_size, low=0.0, high=1.0)
        y = validate.extra_axes("targets", floats(targets), first="B", mean=self.mean)
        validate.extra_axes("kernel", kernel, first="D", bias=validate.same_shape(mean=self.mean.ravel(), bias=bias)[1])
        batch_mean = parallel.mean(y.mean(0))
        shift, batch_variance = batch_mean - self.mean, parallel.mean(jnp.square(y - batch_mean).mean(0))
        # Not the second moment less the squared mean, which cancels in float32.
        variance = (1 - step_size) * (self.variance + step_size * jnp.square(shift)) + step_size * batch_variance
        new = self.replace(mean=self.mean + step_size * shift, variance=variance)
        return new, kernel * (self.scale / new.scale), new.normalize(self.unnormalize(bias))


def _sign_and_size(x: ArrayLike) -> tuple[Array, Array]:
    """With the sign 1 at 0, where `jnp.sign` would make the gradient 0."""
    x = floats(x)
    sign = jnp.where(x < 0, -1, 1).astype(x.dtype)
    return sign, sign * x


def _increasing(name: str, points: ArrayLike) -> Array:
    with jax.ensure_compile_time_eval():
        z = floats(points)
        if z.ndim != 1 or len(z) < 2:
            raise ValueError(f"{name} must be one row of at least two numbers, but has shape {z.shape}.")
        increases = (jnp.diff(z) > 0).all()
        if isinstance(z, jax.core.Tracer):
            return validate.nan_if(~increases, z)
        if not increases:
            raise ValueError(f"{name} must increase, but is {z}.")
    return z

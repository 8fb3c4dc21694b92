"""Batch normalisation and renormalisation."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl.core.types import Array
from jaxrl.kernels import batch_norm


class BatchNorm(nn.Module, kw_only=True):
    """flax's `BatchNorm`, with the same name and variables, and then any named activation, on a native kernel."""

    momentum: float = 0.99
    epsilon: float = 1e-3
    activation: str | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        rows, (scale, bias, mean, variance) = x.reshape(-1, x.shape[-1]), _declare(self, x, jnp.float32)
        statistics = batch_norm.moments(rows) if train else [mean.value, variance.value]
        if train and not self.is_initializing():
            _track(self.momentum, [mean, variance], statistics)
        return batch_norm.normalize(
            rows, scale, bias, statistics, epsilon=self.epsilon, are_own=train, activation=self.activation
        ).reshape(x.shape)


class BatchRenorm(nn.Module, kw_only=True):
    """Batch renormalisation over all axes but the last. Call it with `(x, train)`.

    It is BatchNorm whose training output is corrected toward the running statistics, so that training and acting
    agree. With the batch's mean and standard deviation m and s, and the running ones M and S, it gives
    r (x - m) / s + d, where r = s / S and d = (m - M) / S are clipped and get no gradient.

    Attributes:
        momentum: The share of the running statistics that each training step keeps.
        warmup_steps: Training steps of plain BatchNorm, while the running statistics settle.
        r_max: r is clipped to [1 / r_max, r_max].
        d_max: d is clipped to [-d_max, d_max].

    References:
        Ioffe, Batch Renormalization, 2017. https://arxiv.org/abs/1702.03275
    """

    momentum: float = 0.99
    epsilon: float = 1e-3
    warmup_steps: int = 100_000
    r_max: float = 3.0
    d_max: float = 5.0

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        rows, (scale, bias, mean, variance) = x.reshape(-1, x.shape[-1]), _declare(self, x, float)
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.int32)

        train = train and not self.is_initializing()
        statistics = batch_norm.moments(rows) if train else [mean.value, variance.value]
        if train:
            running_std = jnp.sqrt(variance.value + self.epsilon)
            r = jnp.clip(jnp.sqrt(statistics[1] + self.epsilon) / running_std, 1 / self.r_max, self.r_max)
            d = jnp.clip((statistics[0] - mean.value) / running_std, -self.d_max, self.d_max)
            is_warm = steps.value >= self.warmup_steps
            r, d = jax.lax.stop_gradient((jnp.where(is_warm, r, 1.0), jnp.where(is_warm, d, 0.0)))
            scale, bias = r * scale, d * scale + bias

            _track(self.momentum, [mean, variance], statistics)
            steps.value = jnp.minimum(steps.value + 1, self.warmup_steps)
        return batch_norm.normalize(rows, scale, bias, statistics, epsilon=self.epsilon, are_own=train).reshape(x.shape)


def _declare(
    module: nn.Module, x: Array, dtype: DTypeLike
) -> tuple[Array, Array, nn.Variable[Array], nn.Variable[Array]]:
    """The scale and the bias, and the running mean and variance."""
    size = x.shape[-1:]
    return (
        module.param("scale", nn.initializers.ones, size, dtype),
        module.param("bias", nn.initializers.zeros, size, dtype),
        module.variable("batch_stats", "mean", jnp.zeros, size, jnp.float32),
        module.variable("batch_stats", "var", jnp.ones, size, jnp.float32),
    )


def _track(momentum: float, running: Sequence[nn.Variable[Array]], statistics: Sequence[Array]) -> None:
    for average, latest in zip(running, statistics, strict=True):
        average.value = momentum * average.value + (1 - momentum) * latest

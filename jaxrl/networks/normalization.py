"""Batch renormalisation."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.types import Array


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
        size = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, size, jnp.float32)
        variance = self.variable("batch_stats", "var", jnp.ones, size, jnp.float32)
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.int32)
        scale, bias = self.param("scale", nn.initializers.ones, size), self.param("bias", nn.initializers.zeros, size)

        rows = x.reshape(-1, *size)
        running_mean, running_std = mean.value[None], jnp.sqrt(variance.value[None] + self.epsilon)
        if train and not self.is_initializing():
            batch_mean, batch_variance = rows.mean(0), rows.var(0)
            batch_std = jnp.sqrt(batch_variance[None] + self.epsilon)
            r = jnp.clip(batch_std / running_std, 1 / self.r_max, self.r_max)
            d = jnp.clip((batch_mean[None] - running_mean) / running_std, -self.d_max, self.d_max)
            is_warm = steps.value >= self.warmup_steps
            r, d = jax.lax.stop_gradient((jnp.where(is_warm, r, 1.0), jnp.where(is_warm, d, 0.0)))
            normalized = r * (rows - batch_mean[None]) / batch_std + d

            mean.value = self.momentum * mean.value + (1 - self.momentum) * batch_mean
            variance.value = self.momentum * variance.value + (1 - self.momentum) * batch_variance
            steps.value = jnp.minimum(steps.value + 1, self.warmup_steps)
        else:
            normalized = (rows - running_mean) / running_std
        return (normalized * scale[None] + bias[None]).reshape(x.shape)

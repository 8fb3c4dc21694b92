"""Batch normalisation with weights of unit length, which together keep the effective learning rate steady."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.types import Array, PyTree
from jaxrl.networks.matmul import matmul
from jaxrl.networks.normalization import BatchNorm
from jaxrl.networks.torsos import ACTIVATIONS, MLP, Deferred, Dense, activate


class BatchNormMLP(MLP, kw_only=True):
    """BatchNorm on the inputs; then for each `hidden` size a linear map with no bias, BatchNorm and the activation."""

    @property
    def _has_batch_norm(self) -> bool:
        return True

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        name = self.activation if isinstance(self.activation, str) and self.activation in ACTIVATIONS else None
        x = BatchNorm()(x, train)
        for size in self.hidden:
            linear = Dense(size, use_bias=False, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel))
            x = BatchNorm(activation=name)(linear(Deferred(x)), train)
            x = x if name else activate(self.activation, x)
        return x


def project_weights(weights: PyTree, *, within: tuple[str, ...] = ("mlp", "head")) -> PyTree:
    """With each unit's incoming weights rescaled to length 1, in these parts of one or more `Model`s.

    Give it to an `agents.Optimizer` as its `projection`.

    Example:
        >>> project_weights({"head": {"kernel": jnp.array([[3.0], [4.0]])}})["head"]["kernel"].ravel()
        Array([0.6, 0.8], dtype=float32)
    """

    def project(path: jax.tree_util.KeyPath, x: Array) -> Array:
        keys = [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]
        if not keys or keys[0] not in within or keys[-1] != "kernel":
            return x
        return x * jax.lax.rsqrt(jnp.square(x).sum(0, keepdims=True) + 1e-12)

    return jax.tree.map_with_path(project, weights)

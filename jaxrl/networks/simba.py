"""The SimBa network."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.arrays import floats
from jaxrl.core.types import Array, PyTree
from jaxrl.networks.torsos import dense


class SimBa(nn.Module, kw_only=True):
    """A linear layer, residual blocks of x + Dense(relu(Dense(LayerNorm(x)))), and a last LayerNorm.

    It takes observations of boxes, which it flattens, and as a `critic_network` the actions too. The paper's
    standardised observations are the agent's `normalize_observations`.

    Attributes:
        features: The width. Within a block it is four times that.

    References:
        Lee et al., SimBa: Simplicity Bias for Scaling Up Parameters in Deep RL, 2025. https://arxiv.org/abs/2410.09754
    """

    features: int = 128
    blocks: int = 1

    @nn.compact
    def __call__(self, obs: PyTree, actions: Array | None = None) -> Array:
        x = jnp.concatenate([floats(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves((obs, actions))], axis=-1)
        x = dense(self.features, gain=1.0)(x)
        for _ in range(self.blocks):
            wide = nn.relu(dense(4 * self.features, gain=None)(nn.LayerNorm()(x)))
            x += dense(self.features, gain=None)(wide)
        return nn.LayerNorm()(x)

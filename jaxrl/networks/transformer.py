"""The gated transformer-XL. Within this file the batch axis comes before time, as it does in the cache."""

import math
from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from jaxrl.core import modes, validate
from jaxrl.core.types import Array, Key
from jaxrl.networks.torsos import dense

# Each layer's latest inputs, [B, window, size]; and [B, window], 1 where those are of the running episode.
Cache: TypeAlias = tuple[tuple[Array, ...], Array]

_GATE_BIAS = 2.0


class Transformer(nn.Module, kw_only=True):
    """A gated transformer-XL (GTrXL), for an agent's `memory`.

    Each layer attends to the present step and to the `window` steps before it, within the episode. LayerNorm comes
    before the attention and the MLP, and GRU gates that start nearly shut take the place of residual connections. The
    state is a cache of each layer's latest inputs. Relative positions have learned embeddings, not the paper's
    projected sinusoids.

    Attributes:
        size: The width of the layers, their MLPs and the output.
        layers: How many.
        heads: They share `size`, rounded up.
        window: The earlier steps that each layer attends to.

    References:
        Parisotto et al., Stabilizing Transformers for Reinforcement Learning, 2020. https://arxiv.org/abs/1910.06764
    """

    size: int = 64
    layers: int = 2
    heads: int = 4
    window: int = 32

    def __post_init__(self) -> None:
        for name in ("size", "layers", "heads", "window"):
            object.__setattr__(self, name, validate.count(name, getattr(self, name)))
        super().__post_init__()

    @property
    def context_length(self) -> int:
        """How many earlier steps an output can depend on."""
        return self.layers * self.window

    def __call__(self, state: Cache, inputs: Array) -> tuple[Cache, Array]:
        """One step, from [B, D] inputs to the next state and [B, size] outputs."""
        state, outputs = self.unroll(state, inputs[None], jnp.zeros((1, len(inputs)), bool))
        return state, outputs[0]

    @nn.compact
    @modes.numpy_promotion()
    def unroll(self, state: Cache, inputs: Array, first: Array) -> tuple[Cache, Array]:
        """[T, B, D] inputs at once. The state starts afresh where `first` is true."""
        caches, is_filled = state
        episodes = jnp.concatenate([jnp.where(is_filled > 0, 0, -1), first.T.cumsum(1)], axis=1)
        is_kept = episodes[:, -self.window :] == episodes[:, -1:]
        x, kept = dense(self.size, gain=1.0, name="embedding")(inputs.swapaxes(0, 1)), []
        for layer, cache in enumerate(caches):
            context = jnp.concatenate([cache, _normalize(x)], axis=1)
            kept.append(jnp.where(is_kept[..., None], context[:, -self.window :], 0.0))
            attended = _Attention(self.heads, self.window, name=f"attention_{layer}")(context, episodes)
            x = _Gate(name=f"attention_gate_{layer}")(x, nn.relu(attended))
            hidden = nn.relu(dense(self.size, gain=math.sqrt(2), name=f"hidden_{layer}")(_normalize(x)))
            x = _Gate(name=f"mlp_gate_{layer}")(x, nn.relu(dense(self.size, gain=1.0, name=f"output_{layer}")(hidden)))
        return (tuple(kept), is_kept.astype(is_filled.dtype)), x.swapaxes(0, 1)

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> Cache:
        """An empty cache."""
        shape = (*input_shape[:-1], self.window)
        caches = tuple(jnp.zeros((*shape, self.size), jnp.float32) for _ in range(self.layers))
        return caches, jnp.zeros(shape, jnp.float32)


class _Attention(nn.Module):
    """From [B, window + T, D] to [B, T, D]. Blocks of at most `window` queries keep the cost linear in T."""

    heads: int
    window: int

    @nn.compact
    def __call__(self, context: Array, episodes: Array) -> Array:
        (batch, total, size), window = context.shape, self.window
        shape = self.heads, -(-size // self.heads)
        projection = nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2))
        to_query, to_key, to_value = (
            self.param(name, projection, (size, *shape)) for name in ("query", "key", "value")
        )
        content_bias = self.param("content_bias", nn.initializers.zeros, shape)
        position_bias = self.param("position_bias", nn.initializers.ones, shape)
        positions = self.param("positions", nn.initializers.zeros, (window + 1, *shape))

        context, episodes = _to_blocks(context, window), _to_blocks(episodes, window)
        queries = jnp.einsum("btd,dhk->bthk", context[:, window:], to_query)
        # einsum takes the cheapest order. For one step it projects the query back, and not the whole window.
        by_content = jnp.einsum("bthk,dhk,bsd->bhts", queries + content_bias, to_key, context)
        by_position = _skew(jnp.einsum("bthk,rhk->bhtr", queries + position_bias, positions))
        offsets = np.arange(context.shape[1]) - np.arange(queries.shape[1])[:, None]
        is_visible = (offsets >= 0) & (offsets <= window) & (episodes[:, window:, None] == episodes[:, None])
        weights = nn.softmax(jnp.where(is_visible[:, None], (by_content + by_position) / math.sqrt(shape[1]), -1e30))
        values = jnp.einsum("bhts,bsd,dhk->bthk", weights, context, to_value)
        return dense(size, gain=1.0, name="output")(values.reshape(batch, -1, math.prod(shape))[:, : total - window])


class _Gate(nn.Module):
    """A GRU's update of the stream x by a sublayer's output y."""

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        size = x.shape[-1]
        reset_in, update_in, new_in = jnp.split(dense(3 * size, gain=1.0, name="input")(y), 3, axis=-1)
        reset, update = jnp.split(dense(2 * size, gain=1.0, name="stream")(x), 2, axis=-1)
        candidate = jnp.tanh(new_in + dense(size, gain=1.0, name="candidate")(nn.sigmoid(reset_in + reset) * x))
        return x + nn.sigmoid(update_in + update - _GATE_BIAS) * (candidate - x)


def _normalize(x: Array) -> Array:
    """LayerNorm with no weights, which would go stale in the cache. The linear maps that follow do their work."""
    return nn.standardize(x, axis=-1, epsilon=1e-5)


def _to_blocks(x: Array, window: int) -> Array:
    """[B, window + T, ...] as N blocks of steps, each after the window before it: [B * N, window + T / N, ...]."""
    if x.shape[1] <= 2 * window:
        return x
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % window), *[(0, 0)] * (x.ndim - 2)])
    blocks = padded.reshape(len(x), -1, window, *x.shape[2:])
    return jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], axis=2).reshape(-1, 2 * window, *x.shape[2:])


def _skew(x: Array) -> Array:
    """[..., T, R] to [..., T, T + R - 1], with row t moved t places to the right."""
    *batch, rows, width = x.shape
    flat = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, rows)]).reshape(*batch, -1)
    return flat[..., :-rows].reshape(*batch, rows, rows + width - 1)

"""The minimal GRU, whose gates do not read its state, so that a sequence is one associative scan."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import modes, validate
from jaxrl.core.types import Array, Key
from jaxrl.networks.torsos import dense


class MinGRU(nn.Module, kw_only=True):
    """Layers of minimal GRUs with highway connections, for an agent's `memory`.

    In each layer, one linear map of the input x gives a candidate u and the gates f and p. The state becomes
    h = (1 - f) R h + f u, and the output is p h + (1 - p) x.

    In the paper R is the identity. Such a state only fades, so it says what happened but hardly when. Here R turns half
    of the units, in pairs that share their f, each by a fixed angle: they are complex numbers with a phase.

    Attributes:
        size: The width of each layer, and of the output.
        layers: How many.
        rotary: False makes R the identity.

    References:
        Feng et al., Were RNNs All We Needed?, 2024. https://arxiv.org/abs/2410.01201
    """

    size: int = 64
    layers: int = 4
    rotary: bool = True

    def __post_init__(self) -> None:
        for name in ("size", "layers"):
            object.__setattr__(self, name, validate.count(name, getattr(self, name)))
        super().__post_init__()

    def __call__(self, state: Array, inputs: Array) -> tuple[Array, Array]:
        """One step, from [B, D] inputs to the next state and [B, size] outputs."""
        state, outputs = self.unroll(state, inputs[None], jnp.zeros((1, len(inputs)), bool))
        return state, outputs[0]

    @nn.compact
    @modes.numpy_promotion()
    def unroll(self, state: Array, inputs: Array, first: Array) -> tuple[Array, Array]:
        """[T, B, D] inputs at once. The state starts afresh where `first` is true."""
        size, pairs = self.size, self.size // 4 if self.rotary else 0
        # Time constants begin at about 20 steps in the pairs, and from 2 to about 50 in the rest.
        gate_bias = np.concatenate([np.full(pairs, 3.0), np.linspace(0.0, 4.0, size - 2 * pairs)], dtype=np.float32)
        angles = np.arange(1, len(inputs) + 1)[:, None, None] * np.linspace(0.0, np.pi, pairs + 2)[1:-1]
        x, last = dense(size, gain=1.0, name="embedding")(inputs), []
        for layer in range(self.layers):
            projected = dense(3 * size - pairs, gain=1.0, name=f"layer_{layer}")(x)
            candidate, highway, gate = jnp.split(projected, [size, 2 * size], axis=-1)
            update = nn.sigmoid(gate - gate_bias)
            update = jnp.concatenate([update[..., :pairs], update], axis=-1) if pairs else update
            decay = jnp.where(first[..., None], 0.0, 1 - update)
            # In a frame that turns with R, the state only decays.
            decays, sums = jax.lax.associative_scan(_compose, (decay, update * _rotate(candidate, -angles)))
            hidden = _rotate(decays * state[:, layer] + sums, angles)
            x += nn.sigmoid(highway) * (hidden - x)
            last.append(hidden[-1])
        return jnp.stack(last, axis=1), x

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> Array:
        """Zeros, [B, layers, size]."""
        return jnp.zeros((*input_shape[:-1], self.layers, self.size), jnp.float32)


def _rotate(x: Array, angles: np.ndarray) -> Array:
    """With P angles, turn the units i and P + i by the i-th."""
    if not (pairs := angles.shape[-1]):
        return x
    real, imaginary, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    return jnp.concatenate([cos * real - sin * imaginary, sin * real + cos * imaginary, rest], axis=-1)


def _compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two maps h -> a h + b, as one."""
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]

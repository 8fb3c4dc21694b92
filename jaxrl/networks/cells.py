"""The built-in recurrent cells, by name.

The two here take inputs that are already projected to `gates * size`, which can be done for all steps at once.
"""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core.types import Array, Key
from jaxrl.networks.mingru import MinGRU
from jaxrl.networks.torsos import dense
from jaxrl.networks.transformer import Transformer


class GRU(nn.Module):
    """A gated recurrent unit (Cho et al., 2014), with the reset gate applied after the product.

    Its units begin with time constants from 2 to about 20 steps (after Tallec and Ollivier, 2018). With all at 2,
    nothing is left of an observation, or of its gradient, some twenty steps on.
    """

    size: int
    gates: ClassVar[int] = 3

    @nn.compact
    def __call__(self, state: Array, projected: Array) -> tuple[Array, Array]:
        reset_in, update_in, new_in = jnp.split(projected, 3, axis=-1)
        reset, update, new = jnp.split(dense(3 * self.size, gain=1.0)(state), 3, axis=-1)
        candidate = jnp.tanh(new_in + nn.sigmoid(reset_in + reset) * new)
        update_bias = jnp.broadcast_to(jnp.linspace(0.0, 3.0, self.size, dtype=jnp.float32), update.shape)
        state = candidate + nn.sigmoid(update_in + update + update_bias) * (state - candidate)
        return state, state

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*input_shape[:-1], self.size), jnp.float32)


class LSTM(nn.Module):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with 1 added to the forget gate."""

    size: int
    gates: ClassVar[int] = 4

    @nn.compact
    def __call__(self, state: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], Array]:
        gates = projected + dense(4 * self.size, gain=1.0)(state[1])
        input_gate, forget_gate, cell_gate, output_gate = jnp.split(gates, 4, axis=-1)
        cell = nn.sigmoid(forget_gate + 1.0) * state[0] + nn.sigmoid(input_gate) * jnp.tanh(cell_gate)
        output = nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (cell, output), output

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> tuple[Array, Array]:
        shape = (*input_shape[:-1], self.size)
        return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)


CELLS: dict[str, Callable[..., nn.Module]] = {"gru": GRU, "lstm": LSTM, "mingru": MinGRU, "transformer": Transformer}

"""The built-in recurrent cells, by name.

The two here take inputs that are already projected to `gates * size`, which can be done for all steps at once.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.types import Array, Key, PyTree
from jaxrl.kernels import library, mlp, recurrent
from jaxrl.networks.mingru import MinGRU
from jaxrl.networks.torsos import dense, stored_parameters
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
        products = dense(3 * self.size, gain=1.0)(state) + _fixed_biases(self)[None]
        (state,) = recurrent.gru_step([state], projected, products)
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
        products = dense(4 * self.size, gain=1.0)(state[1]) + _fixed_biases(self)[None]
        cell, output = recurrent.lstm_step(state, projected, products)
        return (cell, output), output

    @nn.nowrap
    def initialize_carry(self, key: Key, input_shape: tuple[int, ...]) -> tuple[Array, Array]:
        shape = (*input_shape[:-1], self.size)
        return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)


def unroll_natively(
    cell: nn.Module, params: Mapping[str, PyTree], state: PyTree, projected: Array, first: Array
) -> PyTree | None:
    """The state after each of [T, B] steps, or `None` if the native kernels do not serve this cell."""
    if type(cell) is not GRU and type(cell) is not LSTM:
        return None
    shape, (states, structure) = (cell.size, cell.gates * cell.size), jax.tree.flatten(state)
    own = stored_parameters(params.get("Dense_0", {}), kernel=shape, bias=shape[1:])
    fits = [jnp.shape(each) for each in states] == [(first.shape[1], cell.size)] * (1 + isinstance(cell, LSTM))
    serves = mlp.serves if len(first) == 1 else mlp.serves_alone  # For one step of a large cell, XLA is as quick.
    if not (fits and serves(projected, own) and library.serves(*states)):
        return None
    return jax.tree.unflatten(
        structure, recurrent.unroll(projected, first, own[0], own[1] + _fixed_biases(cell), states)
    )


def _fixed_biases(cell: GRU | LSTM) -> np.ndarray:
    """The second gate, which says how much of the state is kept, has one that is not trained."""
    biases = np.zeros((cell.gates, cell.size), np.float32)
    biases[1] = np.linspace(0.0, 3.0, cell.size) if isinstance(cell, GRU) else 1.0
    return biases.ravel()


CELLS: dict[str, Callable[..., nn.Module]] = {"gru": GRU, "lstm": LSTM, "mingru": MinGRU, "transformer": Transformer}

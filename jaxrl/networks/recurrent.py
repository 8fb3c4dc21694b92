"""A model with a recurrent cell between its features and its head."""

import functools
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import spaces
from jaxrl.accel import precision
from jaxrl.arrays import merge_axes, over_one_batch_axis, select
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, PyTree
from jaxrl.networks.cells import GRU, LSTM
from jaxrl.networks.model import Model
from jaxrl.networks.state import apply, in_evaluation, variables_of
from jaxrl.networks.torsos import dense


class History(Record):
    """What a recurrent model is given in place of observations: `T` steps of `B` environments.

    Attributes:
        obs: [T, B, ...]
        previous: [T, B, P] what the cell is told of the step before. P may be 0.
        first: [T, B] where the memory starts afresh.
        states: [B, ...] as the first step began: for each part of the agent, a tuple with one for each network.
        skipped: [burn_in, B] steps of the burn-in that leave the memory as it is.
        at: [T', B] the steps after the burn-in, counted from 0, that outputs are wanted for; `None` for all.
        burn_in: How many steps only warm the memory up. They get no gradient.
    """

    obs: PyTree
    previous: Array
    first: Array
    states: dict[str, tuple[PyTree, ...]]
    skipped: Array | None = None
    at: Array | None = None
    burn_in: int = static(default=0)


class RecurrentModel(Model):
    """`Model`, with the cell's output joined to the features. The cell is given the features and `previous`."""

    cell: PyTree = None
    part: str = "actor"
    previous_size: int = 0

    def __call__(self, obs: PyTree, actions: Array | None = None, *, train: bool = False) -> PyTree:
        if self.sees_actions and actions is not None:
            raise ValueError("with memory the action joins after the cell, so use network= in place of critic_network.")
        features, inputs = self.embed(obs, jnp.zeros((len(jax.tree.leaves(obs)[0]), self.previous_size)), train=train)
        _, outputs = self.cell_step(self._blank(inputs.shape), inputs)
        return self.apply_head(jnp.concatenate([outputs, features], axis=-1), actions)

    @nn.compact
    def embed(self, obs: PyTree, previous: Array, *, train: bool = False) -> tuple[Array, Array]:
        features = self._features(obs, train=train)
        inputs = jnp.concatenate([features, previous], axis=-1)
        if isinstance(self.cell, GRU | LSTM):
            inputs = dense(self.cell.gates * self.cell.size, gain=None, name="projection")(inputs)
        return features, inputs

    def cell_step(self, state: PyTree, inputs: Array) -> tuple[PyTree, Array]:
        after, outputs = self.cell(state, inputs)
        if jnp.ndim(outputs) != 2:
            raise ValueError(f"memory must map [B, D] inputs to [B, H] outputs, but gave shape {jnp.shape(outputs)}.")
        return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state), outputs

    @nn.nowrap
    def initial_state(self, batch_size: int) -> PyTree:
        """The memory at the start of an episode."""
        example = spaces.zeros(self.spec.observation_space, (1,)), jnp.zeros((1, self.previous_size))
        (_, inputs), _ = jax.eval_shape(lambda: self.init_with_output(jax.random.key(0), *example, method="embed"))
        return self._blank((batch_size, inputs.shape[-1]))

    @nn.nowrap
    def unroll(self, params: PyTree, history: History, member: int = 0) -> tuple[Array, PyTree]:
        """For each step after the burn-in, what the head is given and the state that the step leaves."""
        if member >= len(history.states.get(self.part, ())):
            raise ValueError(
                f"no hidden state was kept for this {self.part}; give critics= to the exploring make_policy."
            )
        state, steps = history.states[self.part][member], (history.obs, history.previous, history.first)
        if history.burn_in:
            early, steps = (jax.tree.map(lambda x, span=span: x[span], steps) for span in _split(history.burn_in))
            fixed, state, early = jax.lax.stop_gradient((in_evaluation(params), state, early))
            _, states = self._scan(fixed, state, early, history.skipped)
            state = jax.tree.map(lambda x: x[-1], states)
        return self._scan(params, state, steps, None)

    @nn.nowrap
    def run(self, params: PyTree, inputs: History, actions: Array | None = None, *, member: int = 0) -> PyTree:
        unrolled, _ = self.unroll(params, inputs, member)
        if inputs.at is not None:
            unrolled = jnp.take_along_axis(unrolled, inputs.at[..., None], axis=0)
        return self.run_head(params, unrolled, actions)

    @nn.nowrap
    def _blank(self, input_shape: tuple[int, ...]) -> PyTree:
        cell = self.cell.bind({}) if self.cell.scope is None else self.cell  # It may need what its `setup` makes.
        state = cell.initialize_carry(jax.random.key(0), (1, input_shape[-1]))
        return jax.tree.map(lambda x: jnp.repeat(x, input_shape[0], axis=0), state)

    @nn.nowrap
    def _scan(self, params: PyTree, state: PyTree, steps: PyTree, skipped: Array | None) -> tuple[Array, PyTree]:
        obs, previous, first = steps

        def step(state: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
            inputs, is_first, is_skipped = given
            before = select(is_first, self._blank(inputs.shape), state)
            with precision.in_networks():
                after, outputs = cast(PyTree, self.apply(variables_of(params), before, inputs, method="cell_step"))
            after = after if is_skipped is None else select(is_skipped, state, after)
            return after, (outputs, after)

        embed = functools.partial(apply, self, params, method="embed")
        features, inputs = over_one_batch_axis(embed, first.shape, self.conform(obs)[0], previous)
        if len(first) == 1:  # As in acting. A loop would cost more than its body.
            outputs, states = jax.tree.map(lambda x: x[None], step(state, merge_axes((inputs, first, skipped), 2))[1])
        else:
            _, (outputs, states) = jax.lax.scan(step, state, (inputs, first, skipped))
        return jnp.concatenate([outputs, features], axis=-1), states


def _split(time: int) -> tuple[slice, slice]:
    return slice(time), slice(time, None)

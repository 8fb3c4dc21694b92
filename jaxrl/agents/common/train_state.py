"""Weights with their optimiser, and the gradient step."""

from collections.abc import Callable
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import checks, modes, shards
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, PyTree, Scalar
from jaxrl.kernels import adam
from jaxrl.schedules import Scheduled, value_at
from jaxrl.types import OptimizerFactory

AuxT = TypeVar("AuxT")


class Optimizer(Record):
    """How a `TrainState` steps. `BaseAgent.make_optimizer` gives the one that an agent's settings describe."""

    learning_rate: Scheduled
    factory: OptimizerFactory = static(default=optax.adam)
    max_grad_norm: Scalar | None = None


class Minimized(Record, Generic[AuxT]):
    """What `TrainState.minimize` reports: the loss, what else its function gave, and the norm before clipping."""

    loss: Array
    aux: AuxT
    grad_norm: Array


class TrainState(Record):
    """The weights of one or more networks, as any pytree, with their optimiser's state."""

    params: PyTree
    optimizer_state: optax.OptState

    @classmethod
    def init(cls, params: PyTree, optimizer: Optimizer) -> Self:
        """Before the first step."""
        # Some optimisers, such as Rprop, start their state from the rate.
        rate = jnp.asarray(value_at(optimizer.learning_rate, 0.0), jnp.float32)
        return cls(params=params, optimizer_state=optimizer.factory(rate).init(params))

    def minimize(
        self, loss_fn: Callable[[PyTree], tuple[Array, AuxT]], optimizer: Optimizer, *, progress: Scalar = 0.0
    ) -> tuple[Self, Minimized[AuxT]]:
        """One gradient step on `loss_fn(params) -> (loss, aux)`: the gradient is averaged over devices, and clipped."""
        (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(self.params)
        stepped, norm = self.apply_gradients(grads, optimizer, progress=progress)
        return stepped, Minimized(loss=loss, aux=aux, grad_norm=norm)

    def apply_gradients(self, grads: PyTree, optimizer: Optimizer, *, progress: Scalar = 0.0) -> tuple[Self, Array]:
        """`minimize`, for gradients of your own making. It gives their norm from before clipping too."""
        rate, limit = value_at(optimizer.learning_rate, progress), optimizer.max_grad_norm
        checks.scalars(learning_rate=rate, max_grad_norm=limit)
        with modes.numpy_promotion():
            grads, rate = shards.mean(grads), jnp.asarray(rate, jnp.float32)
            stepped = adam.native_step(optimizer.factory, self.params, self.optimizer_state, grads, rate, limit)
            if stepped is None:
                transformation = optimizer.factory(rate)
                state = _with_current_hyperparams(self.optimizer_state, transformation, self.params)
                stepped = adam.plain_step(transformation, self.params, state, grads, limit)
        params, state, norm = stepped
        return self.replace(params=params, optimizer_state=state), norm


def _with_current_hyperparams(
    state: optax.OptState, transformation: optax.GradientTransformation, params: PyTree
) -> optax.OptState:
    """`optax.inject_hyperparams` reads its numbers from its state, so put those of `transformation` there."""

    def is_injected(node: object) -> bool:
        return isinstance(node, optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState)

    def refreshed(old: PyTree, new: PyTree) -> PyTree:
        if not is_injected(old):
            return old
        inner = jax.tree.map(refreshed, old.inner_state, new.inner_state, is_leaf=is_injected)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    if not any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
        return state
    return jax.tree.map(refreshed, state, transformation.init(params), is_leaf=is_injected)


def l2_penalty(params: PyTree, l2_coef: Scalar | None) -> Scalar:
    """Half the coefficient times the squared weights that have two axes or more, which leaves out biases and norms."""
    if l2_coef is None:
        return 0.0
    return 0.5 * l2_coef * sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(params) if leaf.ndim > 1)

"""The parts of a gradient step that all agents share."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.common.hyperparameters import Optimizer, Settings
from jaxrl.core import checks, modes, shards
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Metrics, PyTree, Scalar
from jaxrl.kernels import adam
from jaxrl.schedules import Scheduled, value_at


class UpdateOutput(Record):
    """What `update` reports.

    Attributes:
        metrics: One number each.
        priorities: [B] absolute TD errors, for `update_priorities`; `None` for on-policy agents.
    """

    metrics: Metrics
    priorities: Array | None = None


class LossContext(Record):
    """What `extra_loss` is given, once for each part of the agent.

    Attributes:
        part: "actor" or "critic".
        params: That part's weights, which the gradient is taken for.
        batch: The batch as the networks see it: normalised, and with actions in network units.
        outputs: That part's outputs on the batch, by name.
    """

    part: str = static()
    params: PyTree
    batch: Any
    outputs: dict[str, Any]


ExtraLoss: TypeAlias = Callable[[LossContext], tuple[Scalar, Metrics]]


def extra_term(agent: Settings, part: str, params: PyTree, batch: Any, **outputs: Any) -> tuple[Scalar, Metrics]:
    """The user's term for one part's loss, and its metrics."""
    if agent.extra_loss is None:
        return 0.0, {}
    result = agent.extra_loss(LossContext(part=part, params=params, batch=batch, outputs=outputs))
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError("extra_loss must return (term, metrics), such as (0.0, {}) for a part that it leaves alone.")
    term, metrics = result
    for name, value in {"term": term, **metrics}.items():
        if value is None or jnp.ndim(value) != 0:
            raise ValueError(f"extra_loss's {name} must be one number, but is {value!r}; take its mean.")
    return term, {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def with_extra_metrics(own: Metrics, **parts: Metrics) -> Metrics:
    """An agent's metrics and the user's. A name that both parts report gets the part in front."""
    merged = dict(own)
    for part, metrics in parts.items():
        for name, value in metrics.items():
            label = f"{part}_{name}" if sum(name in others for others in parts.values()) > 1 else name
            if label in merged:
                raise ValueError(f"extra_loss reports {label!r}, which is one of the agent's own metrics; rename it.")
            merged[label] = value
    return merged


class TrainState(Record):
    """Weights with their optimiser's state."""

    params: PyTree
    optimizer_state: optax.OptState

    @classmethod
    def init(cls, params: PyTree, optimizer: Optimizer, learning_rate: Scheduled) -> Self:
        # Some optimisers, such as Rprop, start their state from the rate.
        rate = jnp.asarray(value_at(learning_rate, 0.0), jnp.float32)
        return cls(params=params, optimizer_state=optimizer(rate).init(params))

    @modes.numpy_promotion()
    def step(
        self, grads: PyTree, optimizer: Optimizer, learning_rate: Scalar, max_grad_norm: Scalar | None
    ) -> tuple[Self, Array]:
        """Apply the gradients, and return their norm from before clipping too."""
        checks.scalars(learning_rate=learning_rate, max_grad_norm=max_grad_norm)
        grads, rate = shards.mean(grads), jnp.asarray(learning_rate, jnp.float32)
        stepped = adam.native_step(optimizer, self.params, self.optimizer_state, grads, rate, max_grad_norm)
        if stepped is None:
            transformation = optimizer(rate)
            state = _with_current_hyperparams(self.optimizer_state, transformation, self.params)
            stepped = adam.plain_step(transformation, self.params, state, grads, max_grad_norm)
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


def kernel_penalty(params: PyTree, l2_coef: Scalar | None) -> Scalar:
    """Half the coefficient times the squared kernels. Biases are left alone."""
    if l2_coef is None:
        return 0.0
    kernels = [leaf for path, leaf in jax.tree.leaves_with_path(params) if path[-1].key == "kernel"]
    return 0.5 * l2_coef * sum(jnp.square(kernel).sum() for kernel in kernels)


def tick(phase: Array, period: int | Array) -> Array:
    """Count one gradient step round a period. The result is 0 when the period is up, and never overflows."""
    return jnp.where(phase + 1 >= period, 0, phase + 1)


def copy(params: PyTree) -> PyTree:
    """Weights in buffers of their own, so that a state that holds both can be donated."""
    return jax.tree.map(jnp.copy, params)

"""A reward model, and fitting it to rewards or to preferences."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Dict

from jaxrl import losses, normalize, spaces
from jaxrl.agents.settings.standard import STANDARD
from jaxrl.core import modes, validate
from jaxrl.core.record import Record, static
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, Key, PyTree, Scalar
from jaxrl.data.conforming import conform
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.messages import names
from jaxrl.network_state import has_variables
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import MLP, Activation, Module
from jaxrl.rewards.functions import bare
from jaxrl.rewards.preferences import Preferences
from jaxrl.spaces import Spec, check_spec


class RewardModel(Record):
    """A network from steps to rewards, with its weights. Call it on `Steps`, as any reward."""

    spec: Spec = static()
    model: Model = static()
    params: PyTree
    stats: normalize.Stats  # Of the inputs, and of the rewards. The first fit sets them.
    reward_stats: normalize.Stats

    @classmethod
    @modes.on_host()
    def init(
        cls,
        spec: Spec,
        *,
        inputs: Sequence[str] = ("obs", "actions", "next_obs", "terminated"),
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "silu",
        network: Module | None = None,
        seed: int = 0,
    ) -> Self:
        """Fresh weights.

        Args:
            inputs: The fields of a step that it may depend on.
            network: In place of the `hidden` layers, a linen module from a dict of those fields to [B, D] features.
        """
        check_spec(spec)
        known = {"obs": spec.observation_space, "actions": spec.action_space, "next_obs": spec.observation_space}
        known["terminated"] = Box(0, 1, (), np.uint8)
        seen = Dict(
            {name: names.look_up("input", name, known) for name in ([inputs] if isinstance(inputs, str) else inputs)}
        )
        given = {"hidden": hidden, "activation": activation, "network": network}
        given = {name: STANDARD[name].check(name, value) for name, value in given.items()}
        mlp = MLP(hidden=given["hidden"], activation=activation)  # type: ignore[arg-type]
        model = Model(
            spec=Spec(observation_space=seen, action_space=spec.action_space),
            head=heads.Value(),
            mlp=mlp,
            network=network,
        )
        params, stats = _initial(key_from(seed), model)
        if has_variables(params):
            raise ValueError("a reward model's network must keep no state; use LayerNorm in place of BatchNorm.")
        return cls(spec=spec, model=model, params=params, stats=stats, reward_stats=normalize.init(0.0))

    def __call__(self, steps: Steps) -> Array:
        outputs = self.model.run(self.params, normalize.standardize(self.stats, self._inputs(steps), clip=None))
        return self.reward_stats.mean + jnp.sqrt(self.reward_stats.variance) * outputs

    def _inputs(self, steps: Steps) -> PyTree:
        space: Any = self.model.spec.observation_space
        return self.model.conform({name: getattr(steps, name) for name in space})[0]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """The fitted `model`, and the loss at each update."""

    model: RewardModel
    losses: np.ndarray = dataclasses.field(repr=False)


@modes.on_host()
def fit_regression(
    model: RewardModel,
    steps: Steps,
    *,
    updates: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
    seed: int = 0,
) -> Fit:
    """Fit `steps.rewards` by half the squared error, with Adam and a rate that falls to 0."""
    model, tidy = _ready(model, steps)
    if steps.rewards is None:
        raise ValueError("these steps have no rewards to fit; use steps.replace(rewards=reward(steps)).")
    if not model.reward_stats.count:
        stats = normalize.update(model.reward_stats, jnp.asarray(steps.rewards, jnp.float32))
        model = model.replace(reward_stats=stats.replace(variance=jnp.where(stats.variance > 0, stats.variance, 1.0)))
    return _fit(
        _regression_loss,
        model,
        tidy.replace(rewards=steps.rewards),
        len(steps),
        updates,
        batch_size,
        learning_rate,
        seed,
    )


@modes.on_host()
def fit_preferences(
    model: RewardModel,
    preferences: Preferences,
    *,
    penalty: float = 1e-3,
    updates: int = 2000,
    batch_size: int = 64,
    learning_rate: float = 3e-3,
    seed: int = 0,
) -> Fit:
    """Fit by `losses.preference`, on `batch_size` pairs at a time, with Adam and a rate that falls to 0."""
    if not isinstance(preferences, Preferences):
        raise TypeError(f"preferences must be a jaxrl.rewards.Preferences, but is a {type(preferences).__name__}.")
    model, tidy = _ready(model, preferences.steps)
    given = preferences.replace(steps=tidy), validate.number("penalty", penalty, low=0.0)
    return _fit(_preference_loss, model, given, len(preferences), updates, batch_size, learning_rate, seed)


def conform_steps(steps: Steps, spec: Spec) -> Steps:
    return conform(jax.tree.map(np.asarray, bare(steps)), spec)


def descend(
    key: Key,
    loss: Callable[[PyTree, Array], Array],
    params: PyTree,
    count: int,
    updates: int,
    batch_size: int,
    rate: Scalar,
) -> tuple[PyTree, Array]:
    """Minimise `loss(params, rows)` over random rows of range(count), and give the loss at each update too."""
    optimizer = optax.adam(lambda step: rate * (1 - step / updates))

    def step(carry: PyTree, key: Key) -> tuple[PyTree, Array]:
        value, grads = jax.value_and_grad(loss)(carry[0], jax.random.randint(key, (batch_size,), 0, count))
        with modes.numpy_promotion():  # optax's own arithmetic is not strict.
            changes, state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], changes), state), value

    (params, _), values = jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(key, updates))
    return params, values


@functools.partial(jax.jit, static_argnums=1)
def _initial(key: Key, model: Model) -> tuple[PyTree, normalize.Stats]:
    return model.init_params(key), normalize.init(spaces.zeros(model.spec.observation_space))


def _ready(model: RewardModel, steps: Steps) -> tuple[RewardModel, Steps]:
    if not isinstance(model, RewardModel):
        raise TypeError(f"model must come from jaxrl.rewards.RewardModel.init, but is a {type(model).__name__}.")
    steps = conform_steps(steps, model.spec)
    if model.stats.count:
        return model, steps
    stats = normalize.update(model.stats, model._inputs(steps))
    # An input that never varied here would otherwise be blown up wherever it does.
    return model.replace(
        stats=stats.replace(variance=jax.tree.map(lambda v: jnp.where(v > 1e-12, v, 1.0), stats.variance))
    ), steps


_Loss: TypeAlias = Callable[[RewardModel, PyTree, Array], Array]


def _regression_loss(model: RewardModel, steps: Steps, rows: Array) -> Array:
    return 0.5 * jnp.square(model(steps[rows]) - steps.rewards[rows]).mean()


def _preference_loss(model: RewardModel, given: tuple[Preferences, Scalar], rows: Array) -> Array:
    pairs, penalty = given
    first, second = (model(pairs.steps[side[rows].T]) for side in (pairs.first, pairs.second))
    return losses.preference(
        first_rewards=first, second_rewards=second, labels=pairs.labels[rows], penalty=penalty
    ).mean()


def _fit(
    loss: _Loss, model: RewardModel, given: PyTree, count: int, updates: int, batch_size: int, rate: float, seed: int
) -> Fit:
    sizes = count, validate.size("updates", updates), validate.count("batch_size", batch_size)
    params, values = _descend(
        loss, sizes, key_from(seed), model, given, validate.number("learning_rate", rate, low=0.0)
    )
    if not np.isfinite(values).all():
        raise ValueError(f"the loss became NaN or infinite at update {np.isfinite(values).argmin()}; check the data.")
    return Fit(model=model.replace(params=params), losses=np.asarray(values))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(
    loss: _Loss, sizes: tuple[int, int, int], key: Key, model: RewardModel, given: PyTree, rate: Scalar
) -> tuple[PyTree, Array]:
    return descend(
        key, lambda params, rows: loss(model.replace(params=params), given, rows), model.params, *sizes, rate
    )

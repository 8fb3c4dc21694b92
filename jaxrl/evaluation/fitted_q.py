"""Fitted Q evaluation on arrays: a network learns the features, and its last layer is then solved for exactly."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.accel import precision
from jaxrl.agents.common.train_state import Optimizer, TrainState
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.networks import MLP

_WIDTH = 64
# ReLU and LayerNorm both fit curved values less well, and the horizon multiplies that error.
_TORSO = MLP(hidden=(_WIDTH, _WIDTH), activation="silu")
_BATCH_SIZE = 128
_LEARNING_RATE = 3e-3
_BACKUPS = 300
_RIDGES = 10.0 ** np.arange(-8, 3)
_LEAST_NET_SHARE = 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bellman:
    """The equation Q(inputs) = rewards + discounts Q(next_inputs), with a row for each logged step.

    Attributes:
        inputs: [N, D] standardised observations and actions.
        next_inputs: [N, D] the successors, with the actions of the policy that is evaluated.
        discounts: [N] 0 where nothing follows.
        returns: [N] a rough guess of Q, which sets the network's units.
        bounds: The least and the greatest value that these rewards allow.
    """

    inputs: np.ndarray
    next_inputs: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    returns: np.ndarray
    bounds: tuple[float, float]


class Solution(NamedTuple):
    """What `solve` found.

    Attributes:
        values: Q of each query.
        influence: [N] each step's share of the error of their mean, to first order.
    """

    values: np.ndarray
    influence: np.ndarray


@precision.applied("float32")
def solve(key: Key, bellman: Bellman, queries: np.ndarray, *, steps: int) -> Solution:
    """Q at the `queries`, [M, D], after `steps` gradient steps.

    Gradient steps leave a small error in each backup, which the horizon multiplies. So the last layer is moved to the
    fixed point of its own regression, in float64, which is LSTD-Q (Lagoudakis and Parr, 2003).
    """
    mean, scale = bellman.returns.mean(), bellman.returns.std() or np.abs(bellman.returns).max() or 1.0
    rewards, discounts = (bellman.rewards - (1 - bellman.discounts) * mean) / scale, bellman.discounts
    arrays = bellman.inputs, bellman.next_inputs, rewards, discounts, (np.array(bellman.bounds) - mean) / scale
    params = _fit(key, *(array.astype(np.float32) for array in arrays), -(-steps // _BACKUPS))
    now, after, asked = (np.asarray(_features(params, x), np.float64) for x in (*arrays[:2], queries))
    weights = np.asarray(params["head"], np.float64)

    def td_errors(weights: np.ndarray) -> np.ndarray:
        return np.asarray(rewards + discounts * (after @ weights) - now @ weights)

    # The exact fixed point amounts to adding the TD errors, each weighted by an estimate of how much more often the
    # policy takes that step than the logs did. Where many such ratios are negative, it would extrapolate wildly.
    density_ratios = np.full(len(now), 1 / (1 - discounts).sum())
    covariance, cross = now.T @ now, now.T @ (discounts[:, None] * after)
    penalty = np.diag(np.append(np.full(_WIDTH, np.trace(covariance) / _WIDTH), 0.0))  # None for the constant.
    for ridge in _RIDGES:
        inverse = np.linalg.pinv(covariance + ridge * penalty - cross)
        if (ratios := now @ (asked.mean(0) @ inverse)).sum() >= _LEAST_NET_SHARE * np.abs(ratios).sum():
            density_ratios, weights = ratios, weights + inverse @ (now.T @ td_errors(weights))
            break
    return Solution(values=mean + scale * (asked @ weights), influence=scale * density_ratios * td_errors(weights))


@jax.jit
def _features(params: PyTree, inputs: Array) -> Array:
    return jnp.pad(jnp.asarray(_TORSO.apply(params["torso"], inputs)), ((0, 0), (0, 1)), constant_values=1.0)


def _q_values(params: PyTree, inputs: Array) -> Array:
    return jnp.asarray(_TORSO.apply(params["torso"], inputs)) @ params["head"][:-1] + params["head"][-1]


@jax.jit
def _fit(
    key: Key, inputs: Array, next_inputs: Array, rewards: Array, discounts: Array, bounds: Array, period: int
) -> PyTree:
    """The target network is renewed after each `period` of gradient steps."""
    init_key, key = jax.random.split(key)

    def back_up(backup: Array, state: TrainState) -> TrainState:
        target_params = state.params
        optimizer = Optimizer(learning_rate=_LEARNING_RATE * (1 - backup.astype(jnp.float32) / _BACKUPS))

        def update(step: Array, state: TrainState) -> TrainState:
            rows = jax.random.randint(jax.random.fold_in(key, backup * period + step), (_BATCH_SIZE,), 0, len(inputs))
            next_values = jnp.clip(_q_values(target_params, next_inputs[rows]), bounds[0], bounds[1])
            targets = rewards[rows] + discounts[rows] * next_values
            return state.minimize(
                lambda params: (jnp.square(_q_values(params, inputs[rows]) - targets).mean(), None), optimizer
            )[0]

        return jax.lax.fori_loop(0, period, update, state)

    params = {"torso": _TORSO.init(init_key, inputs[:1]), "head": jnp.zeros(_WIDTH + 1, jnp.float32)}
    state = TrainState.init(params, Optimizer(learning_rate=_LEARNING_RATE))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(_BACKUPS), back_up, state).params

"""NPEC (Gleave et al., 2021): how near to a target a reward can be brought by scaling and shaping it.

It is the least root-mean-square distance over that of the zero reward, from 0 to 1. The scale is not negative.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import normalize
from jaxrl.core import modes, validate
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, ArrayLike, Key, PyTree, Scalar
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import MLP
from jaxrl.rewards.distances import check_tables, check_weights
from jaxrl.rewards.fitting import conform_steps, descend
from jaxrl.rewards.functions import Reward, check_gamma, shaping
from jaxrl.rewards.meshes import evaluated
from jaxrl.spaces import Spec


@modes.on_host()
def tabular_npec(reward: ArrayLike, target: ArrayLike, *, gamma: Scalar, coverage: ArrayLike | None = None) -> float:
    """NPEC, exactly, for [S, A, S] arrays. `coverage` weights the transitions."""
    tables = np.array(check_tables(reward, target), np.float64)
    weights, gamma = np.float64(check_weights("coverage", coverage, tables.shape[1:])), float(check_gamma(gamma))
    # The normal equations of the best potential for each table.
    pairs, totals = weights.sum(1), (weights * tables).sum(2)
    matrix = np.diag(gamma**2 * pairs.sum(0) + pairs.sum(1)) - gamma * (pairs + pairs.T)
    potentials = np.linalg.lstsq(matrix, (gamma * totals.sum(1) - totals.sum(2)).T, rcond=1e-10)[0].T
    rests = tables - gamma * potentials[:, None, None, :] + potentials[:, :, None, None]
    return _ratio(np.sqrt(weights) * rests, np.sqrt(weights) * tables, noise=1e-6)


@modes.on_host()
def npec(
    reward: Reward,
    target: Reward,
    coverage: Steps,
    *,
    gamma: Scalar,
    spec: Spec,
    hidden: tuple[int, ...] = (64, 64),
    updates: int = 4000,
    seed: int = 0,
) -> float:
    """NPEC on these steps, approximately: potentials are networks of the `hidden` sizes, fitted by `updates` steps.

    Args:
        spec: The environment's, for its observation space.
    """
    steps, gamma = conform_steps(coverage, spec), check_gamma(gamma)
    model = Model(spec=spec, head=heads.Value(), mlp=MLP(hidden=tuple(hidden), activation="silu"))
    values = [evaluated(each, steps) for each in (reward, target)]
    # The distance is linear in the potential, so each reward's best one can be found alone.
    rests = [
        _less_shaping(key_from(seed), model, steps, each, gamma, validate.size("updates", updates)) for each in values
    ]
    return _ratio(np.array(rests, np.float64), np.array(values, np.float64), noise=1e-5)


@functools.partial(jax.jit, static_argnums=(1, 5))
def _less_shaping(key: Key, model: Model, steps: Steps, values: Array, gamma: Scalar, updates: int) -> Array:
    stats, scale = normalize.update(normalize.init(steps[0].obs), steps.obs), values.std() + 1e-12
    # What a potential of 1 adds. A network would be slow to reach the large constant that cancels a shift.
    constant = shaping(jnp.float32(1), jnp.float32(1), steps.terminated, gamma)

    def rest(params: PyTree, rows: Array | slice) -> Array:
        part, unit = steps[rows], constant[rows]
        now, after = (
            model.run(params, normalize.standardize(stats, obs, clip=None)) for obs in (part.obs, part.next_obs)
        )
        left = values[rows] / scale - shaping(now, after, part.terminated, gamma)
        return left - unit * (left * unit).sum() / jnp.maximum((unit * unit).sum(), 1e-30)

    init_key, key = jax.random.split(key)
    params, _ = descend(
        key, lambda *given: jnp.square(rest(*given)).mean(), model.init_params(init_key), len(steps), updates, 256, 1e-2
    )
    return scale * rest(params, slice(None))


def _ratio(rests: np.ndarray, wholes: np.ndarray, *, noise: float) -> float:
    """From what no shaping explains of the reward and of the target."""
    if not np.isfinite(rests).all():
        raise ValueError("a reward is NaN or infinite, so the distance is undefined.")
    (ours, theirs), floors = rests.reshape(2, -1), noise * np.linalg.norm(wholes.reshape(2, -1), axis=1)
    if np.linalg.norm(theirs) <= floors[1]:
        raise ValueError("target is nothing but shaping here, so the distance is undefined.")
    scale = max(ours @ theirs, 0.0) / (ours @ ours) if np.linalg.norm(ours) > floors[0] else 0.0
    return float(np.linalg.norm(theirs - scale * ours) / np.linalg.norm(theirs))

"""EPIC and ERC (Gleave et al., 2021): Pearson distances between rewards, from 0 for the same to 1 for opposites."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays import floats, nan_unless
from jaxrl.core import modes, validate
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, ArrayLike, Scalar
from jaxrl.data.episodes import Episode, as_dataset
from jaxrl.rewards.functions import Reward, check_gamma, shaping
from jaxrl.rewards.meshes import MAX_BYTES, evaluated, mean_rewards

# In units of the precision: a standard deviation below this, beside the terms that it came from, is only noise.
_ROUNDING = 8


def pearson_distance(a: ArrayLike, b: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """sqrt((1 - rho) / 2), with rho the correlation of two arrays of one shape.

    It is undefined if one is constant. That is a `ValueError`, or inside `jit` NaN, here and in `epic` and `erc`.

    Example:
        >>> round(float(pearson_distance([1.0, 2.0, 3.0], [30.0, 20.0, 10.0])), 5)
        1.0
    """
    first, second = validate.same_shape(a=floats(a), b=floats(b))
    return _distance((first, abs(first)), (second, abs(second)), check_weights("weights", weights, first.shape))


@modes.on_host()
def canonical(
    reward: Reward, coverage: Steps, *, gamma: Scalar, samples: Steps | None = None, max_bytes: int = MAX_BYTES
) -> Array:
    """[B] the reward on `coverage`, less all potential shaping: R + gamma M(s') - M(s) - gamma mean M(S').

    M is `mean_rewards` over the samples. Where steps terminate, M(s') is left out and the last term is scaled, so that
    a potential which is 0 after termination cancels too.
    """
    return _canonical(reward, coverage, check_gamma(gamma), samples, max_bytes)[0]


@modes.on_host()
def epic(
    a: Reward, b: Reward, coverage: Steps, *, gamma: Scalar, samples: Steps | None = None, max_bytes: int = MAX_BYTES
) -> Array:
    """The Pearson distance of two `canonical` rewards. It ignores potential shaping and positive scale.

    It ignores a shift too, unless steps terminate: a bonus for each step then changes what is best.

    Args:
        coverage: The steps on which the rewards are compared.
        samples: Whose actions and successors the means are taken over; by default the coverage's. The time grows
            with len(coverage) * len(samples).
        max_bytes: For the working memory.
    """
    first, second = (_canonical(reward, coverage, check_gamma(gamma), samples, max_bytes) for reward in (a, b))
    return _distance(first, second, check_weights("weights", None, (len(coverage),)))


@modes.on_host()
def tabular_epic(
    a: ArrayLike,
    b: ArrayLike,
    *,
    gamma: Scalar,
    coverage: ArrayLike | None = None,
    state_weights: ArrayLike | None = None,
    action_weights: ArrayLike | None = None,
) -> Array:
    """EPIC, exactly, for rewards as [S, A, S] arrays. All weights are uniform by default, and need not sum to 1.

    Args:
        coverage: [S, A, S] how much each transition counts in the comparison.
        state_weights: [S] in the means that cancel the shaping.
        action_weights: [A] the same.

    Example:
        >>> reward, potential = jnp.arange(8.0).reshape(2, 2, 2) ** 2, jnp.array([5.0, -3.0])
        >>> round(float(tabular_epic(reward, 2 * reward + 0.9 * potential - potential[:, None, None], gamma=0.9)), 4)
        0.0
    """
    tables, gamma = check_tables(a, b), check_gamma(gamma)
    states = check_weights("state_weights", state_weights, tables[0].shape[:1])
    actions = check_weights("action_weights", action_weights, tables[0].shape[1:2])

    def unshaped(table: Array) -> tuple[Array, Array]:
        means = (table * actions[None, :, None] * states[None, None]).sum((1, 2))
        return table + gamma * means[None, None] - means[:, None, None], abs(table) + abs(means).max()

    return _distance(unshaped(tables[0]), unshaped(tables[1]), check_weights("coverage", coverage, tables[0].shape))


@modes.on_host()
def erc(a: Reward, b: Reward, episodes: Sequence[Episode], *, gamma: Scalar, max_bytes: int = MAX_BYTES) -> Array:
    """Episode return correlation: the Pearson distance of the two rewards' discounted returns on these episodes."""
    data, gamma = as_dataset("episodes", episodes), check_gamma(gamma)
    steps, which = data.flatten(), np.repeat(np.arange(len(data)), data.lengths)
    # Padded to a power of 2, so that resampled episodes share a compilation.
    padding = (0, 2 ** (len(steps) - 1).bit_length() - len(steps))
    steps, which = steps[np.pad(np.arange(len(steps)), padding)], np.pad(which, padding, constant_values=len(data))
    discounts = gamma ** jnp.asarray(np.pad(np.concatenate([np.arange(length) for length in data.lengths]), padding))

    def returns(reward: Reward) -> tuple[Array, Array]:
        terms = discounts * evaluated(reward, steps, max_bytes)
        return jax.ops.segment_sum(terms, which, len(data)), jax.ops.segment_sum(abs(terms), which, len(data))

    return _distance(returns(a), returns(b), check_weights("weights", None, (len(data),)))


def check_tables(a: ArrayLike, b: ArrayLike) -> list[Array]:
    tables = validate.same_shape(a=floats(a), b=floats(b))
    if tables[0].ndim != 3 or tables[0].shape[0] != tables[0].shape[2]:
        raise ValueError(f"rewards must be [S, A, S] arrays, but have shape {tables[0].shape}.")
    return tables


def check_weights(name: str, weights: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    """Weights that sum to 1."""
    given = jnp.ones(shape) if weights is None else validate.number(name, floats(weights), low=0.0)
    if given.shape != shape:
        raise ValueError(f"{name} has shape {given.shape}, but should have {shape}.")
    return given / validate.number(f"the sum of {name}", given.sum(), low=0.0, above=True)


def _canonical(
    reward: Reward, coverage: Steps, gamma: Scalar, samples: Steps | None, max_bytes: int
) -> tuple[Array, Array]:
    """The canonical reward, and the size of the terms that it was made from."""
    own, drawn = evaluated(reward, coverage, max_bytes), coverage if samples is None else samples
    now, after = (mean_rewards(reward, obs, drawn, max_bytes=max_bytes) for obs in (coverage.obs, coverage.next_obs))
    later = after if samples is None else mean_rewards(reward, drawn.next_obs, drawn, max_bytes=max_bytes)

    # M + gamma mean / (1 - gamma P(going on)) is the value of drawing samples for ever, and shaping shifts a value by
    # exactly its potential. That constant enters a step once, less gamma times if the step goes on.
    mean, stopping = jnp.where(drawn.terminated, 0.0, later).mean(), 1 - gamma + gamma * jnp.mean(drawn.terminated)
    share = jnp.where(
        stopping > 0, (1 - gamma + gamma * floats(coverage.terminated)) / jnp.maximum(stopping, 1e-30), 1.0
    )
    return own + shaping(now, after, coverage.terminated, gamma) - gamma * mean * share, abs(own) + abs(now) + abs(
        after
    )


def _distance(first: tuple[Array, Array], second: tuple[Array, Array], weights: Array) -> Array:
    """Half the distance of the centred unit vectors: the square root of 1 - rho would give NaN for equal ones."""

    def unit(name: str, values: Array, sizes: Array) -> Array:
        values = values - (weights * values).sum()
        centred = jnp.sqrt(weights) * (values - (weights * values).sum())  # Twice, for what rounding left.
        std, noise = (
            jnp.linalg.norm(centred.ravel()),
            _ROUNDING * jnp.finfo(values.dtype).eps * (weights * sizes).sum(),
        )
        if not isinstance(std, jax.core.Tracer) and not std > noise:
            problem = "is constant here, but for shaping and rounding" if jnp.isfinite(std) else "is NaN or infinite"
            raise ValueError(f"{name} {problem}, so the distance is undefined.")
        return nan_unless(std > noise, centred / std)

    return jnp.minimum(jnp.linalg.norm((unit("a", *first) - unit("b", *second)).ravel()) / 2, 1.0)

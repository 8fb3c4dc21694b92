"""Statistics of few runs, with bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.core.resampling import percentile_interval, percentiles

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A statistic, and the ends of its confidence interval. Each is a number, or an array if the statistic is."""

    value: Any
    low: Any
    high: Any


def normalize(returns: ArrayLike, *, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """(returns - low) / (high - low), which makes tasks comparable.

    Args:
        low: For each task or for all, the return that scores 0, such as a random policy's.
        high: The return that scores 1, such as a human's.

    Example:
        >>> normalize([[10.0, -300.0]], low=[0, -500], high=[20, -100]).tolist()
        [[0.5, 0.5]]
    """
    table, zero, one = check("returns", returns), np.asarray(low, float), np.asarray(high, float)
    for name, end in (("low", zero), ("high", one)):
        if end.shape not in ((), table.shape[1:]):
            raise ValueError(f"{name} has shape {end.shape}, but returns has {table.shape[1]} tasks.")
    if not (np.isfinite(one - zero) & (one > zero)).all():
        raise ValueError(f"high must be finite and above low for each task, but they are {one} and {zero}.")
    return ((table - zero) / (one - zero)).reshape(np.shape(returns))


def iqm(scores: ArrayLike) -> float:
    """The interquartile mean: that of all runs on all tasks, less the lowest and the highest quarter, rounded down.

    Example:
        >>> iqm([[0.0, 1.0], [2.0, 100.0]])
        1.5
    """
    return float(interquartile_mean(check("scores", scores).ravel()))


def performance_profile(scores: ArrayLike, thresholds: ArrayLike) -> np.ndarray:
    """For each threshold, the fraction of all runs on all tasks that score above it.

    Example:
        >>> performance_profile([[0.0, 1.0], [2.0, 100.0]], [0.5, 2.0]).tolist()
        [0.75, 0.25]
    """
    return (check("scores", scores).ravel() > np.asarray(thresholds, float)[..., None]).mean(-1)


def probability_of_improvement(first: ArrayLike, second: ArrayLike) -> float:
    """The probability that a run of the first agent beats one of the second, on a random task. A tie counts half.

    It is the Mann-Whitney statistic averaged over tasks, so it needs no normalising. The numbers of runs may differ.

    Example:
        >>> probability_of_improvement([1.0, 3.0], [1.0, 2.0])
        0.625
    """
    tables = checked_by_agent({"first": first, "second": second}).values()
    ours, theirs = (np.where(np.isnan(table), -np.inf, table) for table in tables)
    return float(((ours[:, None] > theirs) + 0.5 * (ours[:, None] == theirs)).mean())


def bootstrap(
    statistic: Callable[..., ArrayLike],
    *scores: ArrayLike,
    confidence: float = 0.95,
    resamples: int = _RESAMPLES,
    seed: int = 0,
) -> Estimate:
    """`statistic(*scores)`, with the percentile interval of a stratified bootstrap.

    The runs of each task, and of each array, are resampled independently. One run says nothing of the variance, so its
    interval is NaN. With fewer than about ten, the interval tends to be too narrow.

    Example:
        >>> bootstrap(iqm, [[0.0, 1.0], [0.0, 1.0]])  # The tasks differ, but the runs do not.
        Estimate(value=0.5, low=0.5, high=0.5)
    """
    if not callable(statistic) or not scores:
        raise TypeError("bootstrap takes a statistic and then its scores, as in bootstrap(iqm, scores).")
    tables = [check("scores", each) for each in scores]

    def of_resample(rng: np.random.Generator) -> ArrayLike:
        return statistic(*(np.take_along_axis(x, rng.integers(len(x), size=x.shape), axis=0) for x in tables))

    ends = percentile_interval(of_resample, confidence=confidence, resamples=resamples, seed=seed)
    ends *= 1 if min(map(len, tables)) > 1 else np.nan
    parts = np.asarray(statistic(*tables), float), *ends
    return Estimate(*(part if part.ndim else float(part) for part in parts))


def check(name: str, scores: ArrayLike) -> np.ndarray:
    """As `[runs, tasks]`."""
    if isinstance(scores, Mapping):
        raise TypeError(f"{name} must be one agent's [runs, tasks] array, but is a dict; pick an agent.")
    table = np.asarray(scores, float)
    if table.ndim not in (1, 2) or not table.size:
        raise ValueError(f"{name} must have the shape [runs, tasks] or [runs], but has {table.shape}.")
    return table.reshape(len(table), -1)


def checked_by_agent(scores: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    if not isinstance(scores, Mapping) or not scores:
        raise TypeError("scores must be a dict with a [runs, tasks] array for each agent.")
    tables = {str(name): check(f"the scores of {name}", each) for name, each in scores.items()}
    if len(set((counts := {name: table.shape[1] for name, table in tables.items()}).values())) > 1:
        raise ValueError(f"the scores must be of the same tasks, but their numbers of tasks are {counts}.")
    return tables


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis, less the lowest and the highest quarter, rounded down.

    A NaN, which is a run that diverged, ranks lowest. So the result is NaN only if over a quarter are.
    """
    cut = scores.shape[-1] // 4
    ranked = -np.sort(-scores, axis=-1)  # NumPy sorts NaN to the end.
    return ranked[..., cut : scores.shape[-1] - cut].mean(-1)


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of `interquartile_mean`; NaN for one seed, which says nothing of the variance."""
    seeds = scores.shape[-1]
    picks = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds))
    ends = [percentiles(interquartile_mean(row[picks]), 0.95) for row in scores.reshape(-1, seeds)]
    low, high = np.array(ends).T.reshape(2, *scores.shape[:-1]) * (1 if seeds > 1 else np.nan)
    return low, high

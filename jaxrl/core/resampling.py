"""The bootstrap's percentile interval. Its callers say how their data is drawn again."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.core import validate


def percentile_interval(
    resampled_statistic: Callable[[np.random.Generator], ArrayLike], *, confidence: float, resamples: int, seed: int
) -> np.ndarray:
    """The low and the high end, on a first axis."""
    if not 0 < validate.number("confidence", confidence) <= 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, but is {confidence}.")
    rng, count = np.random.default_rng(validate.seed("seed", seed)), validate.count("resamples", resamples, minimum=2)
    return percentiles(np.array([resampled_statistic(rng) for _ in range(count)], float), confidence)


def percentiles(values: np.ndarray, confidence: float) -> np.ndarray:
    """The low and the high end along the first axis. A NaN ranks lowest."""
    tail = min(round(len(values) * (1 - confidence) / 2), (len(values) - 1) // 2)
    return -np.sort(-values, axis=0)[[-1 - tail, tail]]

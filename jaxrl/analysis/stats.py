"""The interquartile mean over seeds, with a bootstrap interval (Agarwal et al., 2021)."""

import numpy as np

_RESAMPLES = 2000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis, less the lowest and the highest quarter, rounded down.

    A NaN, which is a run that diverged, ranks lowest. So the result is NaN only if over a quarter are.
    """
    cut = scores.shape[-1] // 4
    ranked = -np.sort(-scores, axis=-1)  # NumPy sorts NaN to the end.
    return ranked[..., cut : scores.shape[-1] - cut].mean(-1)


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of `interquartile_mean`; NaN for one seed, which says nothing of the spread."""
    seeds = scores.shape[-1]
    picks = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds))
    tail = _RESAMPLES // 40
    ends = [-np.sort(-interquartile_mean(row[picks]))[[-1 - tail, tail]] for row in scores.reshape(-1, seeds)]
    low, high = np.array(ends).T.reshape(2, *scores.shape[:-1]) * (1 if seeds > 1 else np.nan)
    return low, high

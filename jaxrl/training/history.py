"""Condensing the metrics of many iterations into the rows of a run's history."""

import math
from collections import defaultdict

import numpy as np

from jaxrl.training.iteration import EPISODE_METRICS

_PER_EPISODE = EPISODE_METRICS[1:]


class History:
    """Sums up iterations until a row is closed."""

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []
        self._sums: dict[str, float] = defaultdict(float)
        self._iterations = 0

    def add(self, metrics: dict[str, np.ndarray]) -> None:
        """Take in `[iterations]` arrays, as `run` gives them."""
        episodes = metrics["episodes"].astype(np.float64)
        self._iterations += len(episodes)
        for name, values in metrics.items():
            weighted = (values * episodes)[episodes > 0] if name in _PER_EPISODE else values
            self._sums[name] += float(weighted.sum(dtype=np.float64))

    def recent_return(self) -> float:
        """The mean return of the open row's episodes, or else of the latest row that had any."""
        return self._episode_mean("episode_return")

    def close_row(self, step: int, **measured: float) -> dict[str, float]:
        """Make a row of all that was added since the last."""
        episodes = {name: self._episode_mean(name) for name in _PER_EPISODE} | {"episodes": int(self._sums["episodes"])}
        means = {
            name: total / self._iterations for name, total in self._sums.items() if name not in ("step", *episodes)
        }
        self._rows.append({"step": step} | episodes | measured | means)
        self._sums, self._iterations = defaultdict(float), 0
        return dict(self._rows[-1])

    def columns(self) -> dict[str, np.ndarray]:
        return {name: np.array([row[name] for row in self._rows]) for name in self._rows[0]}

    def _episode_mean(self, name: str) -> float:
        if self._sums["episodes"]:
            return self._sums[name] / self._sums["episodes"]
        return self._rows[-1][name] if self._rows else math.nan

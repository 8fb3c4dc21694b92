"""Choosing the trials of `tune`, with Optuna's tree-structured Parzen estimator (TPE)."""

import math
from collections.abc import Mapping

from jaxrl.storage.tune_folder import Point
from jaxrl.system import extras
from jaxrl.training.experiments.tuning.search_space import Range

_MOST_REPEATS = 200  # After so many random draws that were all tried before, a space counts as exhausted.


class Sampler:
    """It draws the first ten trials at random, and never proposes a point twice.

    Args:
        scores: Of the earlier trials; NaN for one that diverged.
    """

    def __init__(self, ranges: Mapping[str, Range], scores: Mapping[Point, float], seed: int) -> None:
        optuna = extras.load("optuna", extra="tune")
        kinds, seed = optuna.distributions, (seed + len(scores)) % 2**32
        self._distributions = {
            name: kinds.CategoricalDistribution(range(len(x.choices)))
            if x.choices
            else (kinds.IntDistribution if x.is_integer else kinds.FloatDistribution)(x.low, x.high, log=x.is_log)
            for name, x in ranges.items()
        }
        self._tpe, self._random = optuna.samplers.TPESampler(seed=seed), optuna.samplers.RandomSampler(seed=seed ^ 1)
        self._ranges, self._failed = ranges, optuna.trial.TrialState.FAIL
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self._study = optuna.create_study(direction="maximize", sampler=self._tpe)
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._numbers: dict[Point, int] = {}
        for point, score in scores.items():
            self._study.enqueue_trial(dict(zip(ranges, point, strict=True)))
            self._numbers[point] = self._study.ask(self._distributions).number
            self.tell(point, score)

    def ask(self) -> Point | None:
        """A new point, if there is one."""
        for repeats in range(_MOST_REPEATS):
            self._study.sampler = self._random if repeats else self._tpe
            trial = self._study.ask(self._distributions)
            point = tuple(each.round(trial.params[name]) for name, each in self._ranges.items())
            if point not in self._numbers:
                self._numbers[point] = trial.number
                return point
            self._study.tell(trial, state=self._failed)
        return None

    def tell(self, point: Point, score: float) -> None:
        # Optuna would ignore a failed trial, and so keep trying its neighbours.
        self._study.tell(self._numbers[point], -math.inf if math.isnan(score) else score)

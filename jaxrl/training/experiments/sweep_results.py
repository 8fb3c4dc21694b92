"""What a sweep gives back."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.evaluation import stats
from jaxrl.interfaces.protocols import TrainedPolicy
from jaxrl.loop.divergence import TrainingError
from jaxrl.messages import names
from jaxrl.plots import curves
from jaxrl.plots.figures import Axes
from jaxrl.plots.grouping import Curve
from jaxrl.storage.sweep_folder import POINT, TASK, written_value
from jaxrl.training.results import Result, html_table


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SweepResult:
    """The members of a sweep. Its arrays have an axis for any points, for each setting of the grid, and for the seeds.

    Attributes:
        axes: The values along each axis, by name and in order. The last is "seed".
    """

    axes: dict[str, tuple[Any, ...]]
    _members: list[Result]
    _errors: list[TrainingError | None]
    _steps: int  # An interrupted extension may have left some members with fewer in their settings.

    @property
    def returns(self) -> np.ndarray:
        """Each final policy's mean return in evaluation; NaN for a member that diverged or has not finished."""
        targets = [member._config.options["stop_return"] for member in self._members]
        target = np.inf if None in targets else max(targets)
        scores = [_final_return(member, self._steps, target) for member in self._members]
        return np.where(self.diverged, np.nan, self._shaped(scores))

    @property
    def diverged(self) -> np.ndarray:
        return self._shaped([error is not None for error in self._errors])

    @property
    def iqm(self) -> np.ndarray:
        """The interquartile mean of `returns` over the seeds. A NaN ranks lowest, so up to a quarter may be."""
        return stats.interquartile_mean(self.returns)

    @property
    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and high ends of the 95% bootstrap interval of `iqm`."""
        return stats.interval(self.returns)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The members' histories, with the rows on a last axis. Shorter ones are filled up with NaN."""
        histories = [member.history for member in self._members]
        rows = max(len(history.get("step", ())) for history in histories)

        def padded(column: np.ndarray | list[float]) -> np.ndarray:
            return np.concatenate([column, np.full(rows - len(column), np.nan)])

        columns = dict.fromkeys(name for history in histories for name in history)
        return {name: self._shaped([padded(history.get(name, [])) for history in histories]) for name in columns}

    def member(self, **where: object) -> Result:
        """One run, by its value on each axis that has several. Raises its `TrainingError` if it diverged.

        A point is given by its index, and a task's setting by its plain name, as in `point=0, gravity=9.8, seed=1`.
        """
        where = {
            TASK + name if name not in self.axes and TASK + name in self.axes else name: value
            for name, value in where.items()
        }
        for name in where:
            names.look_up("axis", name, self.axes)
        index = 0
        for name, options in self.axes.items():
            known = [written_value(name, option) for option in options]
            if name == POINT and not isinstance(where.get(name), dict):
                known = list(range(len(options)))
            if name not in where and len(options) == 1:
                continue
            value = where.get(name)
            value = value if name == POINT and not isinstance(value, dict) else written_value(name, value)
            if name not in where or value not in known:
                raise ValueError(f"choose {name}= among {known}.")
            index = index * len(options) + known.index(value)
        if error := self._errors[index]:
            raise error
        return self._members[index]

    def policy(self, **where: object) -> TrainedPolicy:
        """The greedy policy of `member(**where)`."""
        return self.member(**where).policy

    def plot(
        self,
        metric: str | Sequence[str] = "episode_return",
        *,
        ax: Axes | None = None,
        labels: Sequence[str] | None = None,
        smooth: int = 1,
        baseline: curves.Baseline | None = None,
    ) -> Axes:
        """Draw each setting's `iqm` of a column against the steps, in its interval, as `jaxrl.plot` does."""
        return curves.draw(self._curves(), metric, ax, labels=labels, smooth=smooth, baseline=baseline)

    def __repr__(self) -> str:
        lines = self._table()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        return html_table(rows, header)

    def _curves(self) -> list[Curve]:
        return [Curve(config=member._config, history=member.history) for member in self._members]

    def _table(self) -> list[list[str]]:
        *grid, _ = self.axes
        lines = [[*grid, "IQM return", "95% interval", "seeds", "diverged"]]
        points = itertools.product(*([_text(name, value) for value in self.axes[name]] for name in grid))
        figures = zip(*map(np.ravel, (self.iqm, *self.interval, self.diverged.sum(-1))), strict=True)
        for point, (iqm, low, high, diverged) in zip(points, figures, strict=True):
            lines.append([*point, f"{iqm:.4g}", f"{low:.4g} to {high:.4g}", str(len(self.axes["seed"])), str(diverged)])
        return lines

    def _shaped(self, values: list[Any]) -> np.ndarray:
        array = np.array(values)
        return array.reshape(*map(len, self.axes.values()), *array.shape[1:])


def _text(name: str, value: object) -> str:
    written = written_value(name, value)
    if name == POINT:
        written = ", ".join(f"{key}={part}" for key, part in written.items()) or "as given"
    return names.printable(written)


def _final_return(member: Result, steps: int, stop_return: float) -> float:
    if "eval_return" not in member.history:
        return np.nan
    score: float = member.history["eval_return"][-1]
    return score if member.history["step"][-1] >= steps or score >= stop_return else np.nan

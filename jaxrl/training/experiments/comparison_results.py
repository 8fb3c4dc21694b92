"""What `compare` gives back."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from jaxrl.evaluation import stats, stats_table
from jaxrl.messages import names
from jaxrl.plots import curves, figures, stats_figures
from jaxrl.plots.figures import Figure
from jaxrl.plots.grouping import Curve
from jaxrl.system import extras
from jaxrl.training.experiments.sweep_results import SweepResult
from jaxrl.training.results import html_table

Baselines: TypeAlias = Mapping[str, tuple[float, float]]

_COLUMNS = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 3.7, 2.8  # Inches.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison:
    """The runs of several agents on several tasks.

    Its methods take `baselines`: for each task, the returns that score 0 and 1, such as random and expert play.
    By default those are the worst and the best of these runs, so scores then change with the set of agents.

    Attributes:
        agents: Their names.
        tasks: Their names, in the order of the arrays' columns.
    """

    agents: tuple[str, ...]
    tasks: tuple[str, ...]
    _sweeps: dict[tuple[str, str], SweepResult]

    @property
    def returns(self) -> dict[str, np.ndarray]:
        """For each agent, the final policies' mean returns as `[seeds, tasks]`; NaN where a run diverged."""
        return {
            agent: np.stack([self.sweep(agent, task).returns for task in self.tasks], axis=-1) for agent in self.agents
        }

    def sweep(self, agent: str, task: str) -> SweepResult:
        """The seeds of one agent on one task, with their histories and policies."""
        names.look_up("agent", agent, dict.fromkeys(self.agents))
        names.look_up("task", task, dict.fromkeys(self.tasks))
        return self._sweeps[agent, task]

    def scores(self, *, baselines: Baselines | None = None) -> dict[str, np.ndarray]:
        """`returns`, normalised for each task. These are what `jaxrl.stats` takes."""
        returns = self.returns
        if baselines is None:
            runs = np.concatenate(list(returns.values()))
            low, high = (np.nan_to_num(extreme.reduce(runs)) for extreme in (np.fmin, np.fmax))
            low = np.where(low < high, low, high - np.maximum(abs(high), 1))  # Where all runs tie, all score 1.
        else:
            low, high = check_baselines(baselines, self.tasks)
        return {agent: stats.normalize(table, low=low, high=high) for agent, table in returns.items()}

    def table(self, *, format: str = "markdown", baselines: Baselines | None = None) -> str:
        """The IQM return on each task, and the IQM score over all, with 95% intervals, in "markdown" or "latex"."""
        return stats_table.table(
            self.scores(baselines=baselines), tasks=self.tasks, returns=self.returns, format=format
        )

    def plot(
        self,
        metric: str = "episode_return",
        *,
        smooth: int = 1,
        baselines: Baselines | None = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Draw each task's learning curves, the IQMs, the performance profiles and the probabilities of improvement.

        Args:
            smooth: As for `jaxrl.plot`.
            figure: An empty Matplotlib figure, which is resized and returned. By default pyplot makes one.
        """
        names.look_up("metric", metric, {name: None for curve in self._curves() for name in curve.history})
        scores = self.scores(baselines=baselines)
        columns = min(len(self.tasks), max(_COLUMNS, math.ceil(len(self.tasks) ** 0.5)))
        rows, pairs = math.ceil(len(self.tasks) / columns), math.comb(len(self.agents), 2)
        heights = [rows * _PANEL_HEIGHT, max(_PANEL_HEIGHT, 0.8 + 0.25 * pairs)]
        figure = extras.load("matplotlib.pyplot", extra="plot").figure() if figure is None else figure
        figure.set_size_inches(max(columns, _COLUMNS) * _PANEL_WIDTH, sum(heights) + 0.3)
        figure.set_layout_engine("constrained")
        upper, lower = figure.subfigures(2, height_ratios=heights, squeeze=False).flat

        panels = [upper.add_subplot(rows, columns, index + 1) for index in range(len(self.tasks))]
        for task, ax in zip(self.tasks, panels, strict=True):
            for index, agent in enumerate(self.agents):
                runs = curves.having(self.sweep(agent, task)._curves(), metric)
                if runs:
                    curves.draw_group(ax, runs, metric, smooth, index, color=f"C{index}")
            curves.name_axes(ax, metric, task)
        drawers = [stats_figures.plot_iqm, stats_figures.plot_profiles]
        drawers += [stats_figures.plot_improvement] if pairs else []
        axes = [draw(scores, ax=ax) for draw, ax in zip(drawers, lower.subplots(1, len(drawers)), strict=True)]

        # One legend serves all panels.
        if legend := axes[1].get_legend():
            legend.remove()
        labels = [figures.literal(agent) for agent in self.agents]
        fitting = int(figure.get_figwidth() / (0.7 + 0.09 * max(map(len, labels))))
        figure.legend(axes[1].lines, labels, loc="outside upper center", ncols=max(fitting, 1), frameon=False)
        return figure

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        header, *rows = stats_table.rows_of(self.scores(), self.tasks, self.returns)
        return html_table(rows, header)

    def _curves(self) -> list[Curve]:
        runs = ((agent, curve) for (agent, _), sweep in self._sweeps.items() for curve in sweep._curves())
        return [dataclasses.replace(curve, label=agent) for agent, curve in runs]


def check_baselines(baselines: Baselines, tasks: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The `[tasks]` returns that score 0, and those that score 1."""
    for task in tasks:
        if not isinstance(baselines, Mapping) or np.shape(baselines.get(task, ())) != (2,):
            raise ValueError(f"baselines needs a low and a high return for each task, but has none for {task!r}.")
    low, high = np.array([baselines[task] for task in tasks], float).T
    stats.normalize(np.zeros((1, len(tasks))), low=low, high=high)  # It refuses a range that is empty.
    return low, high

"""Learning curves."""

import warnings
from collections.abc import Sequence

import numpy as np

from jaxrl.analysis import figures, grouping, stats
from jaxrl.analysis.figures import Axes
from jaxrl.analysis.grouping import Curve
from jaxrl.core import checks, extras, names

_MOST_POINTS = 200


def draw(
    curves: Sequence[Curve],
    metric: str | None,
    ax: Axes | None = None,
    *,
    labels: Sequence[str] | None = None,
    smooth: int = 1,
) -> Axes:
    """A line for each group of runs that differ only in their seeds: the interquartile mean, in its 95% interval."""
    extras.load("matplotlib", extra="plot")
    columns = {name: None for curve in curves for name in curve.history}
    is_offline = all(curve.config.offline is not None for curve in curves)
    metric = metric or next((name for name in columns if is_offline and "loss" in name), "episode_return")
    names.look_up("metric", metric, columns)
    checks.count("smooth", smooth)
    groups = grouping.groups_of_seeds(having(curves, metric))
    found = grouping.labels_of([group[0] for group in groups])
    if labels is not None and len(labels := checked_labels(labels)) != len(groups):
        raise ValueError(f"labels has {len(labels)} names, but there are {len(groups)} lines: {'; '.join(found)}.")

    ax = figures.new_axes() if ax is None else ax
    for index, (group, label) in enumerate(zip(groups, labels or found, strict=True)):
        if len(group) > 1:
            label += f" ({len(group)} seeds)"
        if diverged := sum(curve.config.diverged is not None for curve in group):
            label += f", {diverged} diverged"
        draw_group(ax, group, metric, smooth, index, label=figures.literal(label))
    tasks = {group[0].config.task or "" for group in groups}
    name_axes(ax, metric, tasks.pop() if len(tasks) == 1 else "", is_offline=is_offline)
    figures.add_legend(ax)
    return ax


def checked_labels(labels: Sequence[str]) -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Sequence):
        raise TypeError(f"labels must be a list of names, but is {labels!r}.")
    return [str(label) for label in labels]


def having(curves: Sequence[Curve], metric: str) -> list[Curve]:
    """Those with values of the metric, and those that diverged. The others get a warning."""
    kept = []
    for curve in curves:
        if np.isnan(curve.history.get(metric, np.nan)).all() and not curve.config.diverged:
            seed = curve.config.seed
            warnings.warn(f"a run with the seed {seed} has no {names.printable(metric)}; it is left out.", stacklevel=4)
        else:
            kept.append(curve)
    return kept


def draw_group(ax: Axes, group: list[Curve], metric: str, smooth: int, index: int, **style: str) -> None:
    steps, scores = _aligned(group, metric, checks.count("smooth", smooth))
    (line,) = ax.plot(steps, stats.interquartile_mean(scores), marker="o" if len(steps) == 1 else None)
    line.set(linestyle=figures.line_style(index), gid=figures.LABELLED, **style)
    if len(group) > 1 and len(steps):
        ax.fill_between(steps, *stats.interval(scores), color=line.get_color(), alpha=0.2, linewidth=0)


def name_axes(ax: Axes, metric: str, title: str, *, is_offline: bool = False) -> None:
    ax.set(
        xlabel="gradient steps" if is_offline else "environment steps",
        ylabel=figures.literal(metric.replace("_", " ")),
        title=figures.literal(title),
    )
    ax.xaxis.set_major_formatter(extras.load("matplotlib.ticker", extra="plot").EngFormatter(sep=""))
    ax.grid(alpha=0.3)


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """A centred moving average. Near the ends it has fewer rows."""
    if window == 1 or not len(values):
        return values
    kernel = np.ones(min(window, 2 * len(values)))
    centre = slice((len(kernel) - 1) // 2, (len(kernel) - 1) // 2 + len(values))
    return np.convolve(values, kernel)[centre] / np.convolve(np.ones(len(values)), kernel)[centre]


def _aligned(group: list[Curve], metric: str, smooth: int) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and `[steps, runs]` values. They span what all runs have, except that one that diverged turns NaN."""
    series, spans = [], []
    for curve in group:
        steps = curve.history.get("step", np.array([]))
        values = curve.history.get(metric, np.full(len(steps), np.nan))
        series.append((steps[~np.isnan(values)], _smoothed(values[~np.isnan(values)], smooth)))
        if len(series[-1][0]) and not curve.config.diverged:
            spans.append(series[-1][0][[0, -1]])
    grid = np.unique(np.concatenate([steps for steps, _ in series]))
    if spans:
        if (end := min(last for _, last in spans)) < 0.9 * grid[-1]:
            warnings.warn(f"one seed has come only to step {end:,}, so its curve ends there.", stacklevel=5)
        grid = grid[(grid >= max(first for first, _ in spans)) & (grid <= min(last for _, last in spans))]
    if len(group) > 1 and len(grid) > _MOST_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MOST_POINTS).astype(int)]
    nothing = np.full(len(grid), np.nan)
    columns = [np.interp(grid, steps, values, right=np.nan) if len(steps) else nothing for steps, values in series]
    return grid, np.stack(columns, axis=-1)

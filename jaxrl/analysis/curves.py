"""Learning curves."""

import dataclasses
import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.analysis import stats
from jaxrl.core import extras, names

_MOST_POINTS = 200
# These settings change nothing that is learned, or only its luck.
_INCIDENTAL = (
    "seed",
    "steps",
    "record",
    "processes",
    "workers",
    "log_every",
    "eval_every",
    "eval_episodes",
    "checkpoint_every",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve:
    settings: dict[str, Any]
    history: dict[str, np.ndarray]


def draw(curves: Sequence[Curve], metric: str | None, ax: Any = None) -> Any:
    """A line for each group of runs that differ only in their seeds: the interquartile mean, in its 95% interval."""
    ticker = extras.load("matplotlib.ticker", extra="plot")
    columns = {name: None for curve in curves for name in curve.history}
    is_offline = all("offline" in curve.settings["record"] for curve in curves)
    metric = metric or next((name for name in columns if is_offline and "loss" in name), "episode_return")
    names.look_up("metric", metric, columns)
    groups: dict[str, list[Curve]] = defaultdict(list)
    for curve in curves:
        if np.isnan(curve.history.get(metric, np.nan)).all() and "diverged" not in curve.settings["record"]:
            warnings.warn(
                f"a run with the seed {curve.settings['seed']} has no {names.printable(metric)}; it is left out.",
                stacklevel=3,
            )
            continue
        groups[json.dumps(_essence(curve), sort_keys=True)].append(curve)
    if ax is None:
        _, ax = extras.load("matplotlib.pyplot", extra="plot").subplots(figsize=(7, 4), layout="constrained")

    essences = [_essence(group[0]) for group in groups.values()]
    for index, (group, label) in enumerate(zip(groups.values(), _labels(essences), strict=True)):
        steps, scores = _aligned(group, metric)
        label += f" ({len(group)} seeds)" * (len(group) > 1)
        if diverged := sum("diverged" in curve.settings["record"] for curve in group):
            label += f", {diverged} diverged"
        style = {"linestyle": ["-", "--", ":", "-."][index // 10 % 4], "marker": "o" if len(steps) == 1 else None}
        (line,) = ax.plot(steps, stats.interquartile_mean(scores), label=_literal(label), **style)
        if len(group) > 1 and len(steps):
            ax.fill_between(steps, *stats.interval(scores), color=line.get_color(), alpha=0.2, linewidth=0)

    tasks = {str(essence.get("task", "")) for essence in essences}
    ax.set(
        xlabel="gradient steps" if is_offline else "environment steps",
        ylabel=_literal(metric.replace("_", " ")),
        title=_literal(tasks.pop()) if len(tasks) == 1 else "",
    )
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small")
    return ax


def _literal(text: str) -> str:
    """Matplotlib takes what stands between dollars for maths."""
    return names.printable(text).replace("$", r"\$")


def _essence(curve: Curve) -> dict[str, Any]:
    essence = {name: value for name, value in curve.settings.items() if name not in _INCIDENTAL}
    record = curve.settings["record"]
    own = () if "task" in essence else ("environment", "factory")
    return essence | {name: record.get(name) for name in ("horizon", "prefill", *own)}


def _labels(essences: list[dict[str, Any]]) -> list[str]:
    """The algorithm, and whatever sets a group apart from others of that algorithm."""
    labels = []
    for essence in essences:
        kind = essence["algorithm"]
        peers = [other for other in essences if other["algorithm"] == kind]
        apart = [name for name, value in essence.items() if any(peer.get(name) != value for peer in peers)]
        if "task" in essence and any(other.get("task") != essence["task"] for other in essences):
            apart = list(dict.fromkeys(["task", *apart]))
        title = kind.upper() if isinstance(kind, str) else "your agent"
        labels.append(", ".join([title, *(f"{name}={str(essence[name])[:40]}" for name in apart)]))
    return labels


def _aligned(group: list[Curve], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and `[steps, runs]` values. They span what all runs have, except that one that diverged turns NaN."""
    series, spans = [], []
    for curve in group:
        steps = curve.history.get("step", np.array([]))
        values = curve.history.get(metric, np.full(len(steps), np.nan))
        series.append((steps[~np.isnan(values)], values[~np.isnan(values)]))
        if len(series[-1][0]) and "diverged" not in curve.settings["record"]:
            spans.append(series[-1][0][[0, -1]])
    grid = np.unique(np.concatenate([steps for steps, _ in series]))
    if spans:
        if (end := min(last for _, last in spans)) < 0.9 * grid[-1]:
            warnings.warn(f"one seed has come only to step {end:,}, so its curve ends there.", stacklevel=4)
        grid = grid[(grid >= max(first for first, _ in spans)) & (grid <= min(last for _, last in spans))]
    if len(group) > 1 and len(grid) > _MOST_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MOST_POINTS).astype(int)]
    nothing = np.full(len(grid), np.nan)
    columns = [np.interp(grid, steps, values, right=np.nan) if len(steps) else nothing for steps, values in series]
    return grid, np.stack(columns, axis=-1)

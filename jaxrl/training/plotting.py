"""`plot`: gathering the curves of results and folders."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl.core.files import absolute
from jaxrl.training import plots
from jaxrl.training.results import Result
from jaxrl.training.saving.folder import SETTINGS, RunFolder
from jaxrl.training.sweep_results import SweepResult


def plot(*sources: Result | SweepResult | str | os.PathLike[str], metric: str | None = None, ax: Any = None) -> Any:
    """Draw learning curves, and return Matplotlib's axes.

    Runs that differ only in their seeds make one line, their interquartile mean, in a band of its 95% interval.

    Args:
        sources: Results, or folders. A folder stands for every run within it.
        metric: A column of the history; by default the training return, or for an offline run its first loss.
    """
    curves: list[plots.Curve] = []
    folders: dict[Path, RunFolder] = {}
    for source in sources:
        if isinstance(source, SweepResult):
            curves += source._curves()
        elif isinstance(source, Result):
            curves.append(plots.Curve(settings=source.settings, history=source.history))
        elif not (found := list(_runs_in(absolute(source)))):
            raise ValueError(f"{source} holds no run.")
        else:
            folders |= {path.resolve(): RunFolder(path) for path in found}
    curves += [plots.Curve(settings=run.settings(), history=run.history().columns()) for run in folders.values()]
    if not any(curve.history for curve in curves):
        raise ValueError("there are no metrics to plot yet.")
    return plots.draw(curves, metric, ax)


def _runs_in(folder: Path) -> Iterable[Path]:
    if (folder / SETTINGS).is_file():
        return [folder]
    inner = sorted(path for path in folder.glob("*") if path.is_dir() and not path.name.startswith("."))
    return itertools.chain.from_iterable(map(_runs_in, inner))

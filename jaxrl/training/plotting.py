"""`plot`: gathering the curves of results and folders."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl.analysis import curves
from jaxrl.core.files import absolute
from jaxrl.storage.run_folder import SETTINGS, RunFolder
from jaxrl.training.results import Result
from jaxrl.training.sweep_results import SweepResult


def plot(*sources: Result | SweepResult | str | os.PathLike[str], metric: str | None = None, ax: Any = None) -> Any:
    """Draw learning curves, and return Matplotlib's axes.

    Runs that differ only in their seeds make one line, their interquartile mean, in a band of its 95% interval.

    Args:
        sources: Results, or folders. A folder stands for every run within it.
        metric: A column of the history; by default the training return, or for an offline run its first loss.
    """
    runs: list[curves.Curve] = []
    folders: dict[Path, RunFolder] = {}
    for source in sources:
        if isinstance(source, SweepResult):
            runs += source._curves()
        elif isinstance(source, Result):
            runs.append(curves.Curve(settings=source.settings, history=source.history))
        elif not (found := list(_runs_in(absolute(source)))):
            raise ValueError(f"{source} holds no run.")
        else:
            folders |= {path.resolve(): RunFolder(path) for path in found}
    runs += [curves.Curve(settings=run.settings(), history=run.history().columns()) for run in folders.values()]
    if not any(curve.history for curve in runs):
        raise ValueError("there are no metrics to plot yet.")
    return curves.draw(runs, metric, ax)


def _runs_in(folder: Path) -> Iterable[Path]:
    if (folder / SETTINGS).is_file():
        return [folder]
    inner = sorted(path for path in folder.glob("*") if path.is_dir() and not path.name.startswith("."))
    return itertools.chain.from_iterable(map(_runs_in, inner))

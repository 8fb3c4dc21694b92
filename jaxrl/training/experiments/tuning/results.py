"""What `tune` gives back."""

import dataclasses
import html
import math
from typing import Generic, Literal, TypeAlias, TypeVar

import numpy as np

from jaxrl.evaluation.stats import Estimate
from jaxrl.messages import names
from jaxrl.storage.agent_config import written
from jaxrl.system import extras
from jaxrl.training.results import html_table

AgentT = TypeVar("AgentT", covariant=True)
Outcome: TypeAlias = Literal["improved", "not improved", "out of time"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TuneResult(Generic[AgentT]):
    """The outcome of `tune`. Printed, it has the verdict and a table of the finalists.

    Attributes:
        agent: The best agent, untrained. Unless `outcome` is "improved", it is the starting agent.
        outcome: "improved", "not improved", or "out of time" if too few runs finished to tell.
        gain: The best finalist's mean return less the start's, with its 95% interval, on seeds that had no part in
            choosing it; `None` if it did not come to that comparison.
        trials: The settings and the return of each trial, best first. These returns are optimistic, being of one seed.
    """

    agent: AgentT
    outcome: Outcome
    gain: Estimate | None
    trials: list[tuple[dict[str, object], float]]
    _verdict: str
    _finalists: list[tuple[dict[str, object], np.ndarray]]  # With their returns in the selection. The start is last.

    def __repr__(self) -> str:
        lines = self._table()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join([self._verdict, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        return f"<p>{html.escape(self._verdict)}</p>{html_table(rows, header)}"

    def _table(self) -> list[list[str]]:
        """A column for each finalist, since schedules are long and settings are many."""
        *finalists, (start, returns) = self._finalists
        lines = [["", *(f"finalist {place + 1}" for place in range(len(finalists))), "start"]]
        lines += [[name, *(_text(name, x[name]) for x, _ in self._finalists)] for name in start]
        means = ["diverged" if np.isnan(x).any() else f"{x.mean():.6g}" for _, x in self._finalists if len(returns)]
        return lines + [["return in selection", *means]] * bool(means)


def _text(name: str, value: object) -> str:
    """A schedule's window is left out where it is the whole run."""
    return names.printable(written(name, value)).replace(", begin=0.0, until=1.0", "")


def rank(returns: np.ndarray) -> tuple[int, float]:
    """Higher is better: first by how few runs diverged, and then by the mean of the others."""
    finished = returns[~np.isnan(returns)]
    return len(finished) - len(returns), float(finished.mean()) if len(finished) else -math.inf


def paired_gain(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """The mean difference over the seeds on which neither diverged, with Student's 95% interval.

    A bootstrap's would be far too narrow for so few seeds.
    """
    differences = (ours - theirs)[~np.isnan(ours - theirs)]
    count, mean, error = len(differences), float(differences.mean()) if len(differences) else math.nan, math.nan
    if count > 1:
        quantile = extras.load("scipy.special", extra="tune").stdtrit(count - 1, 0.975)
        error = float(quantile * differences.std(ddof=1) / math.sqrt(count))
    return Estimate(mean, mean - error, mean + error)


def describe_test(ours: np.ndarray, theirs: np.ndarray) -> str:
    gain, diverged = paired_gain(ours, theirs), [int(np.isnan(x).sum()) for x in (ours, theirs)]
    text = f"On {len(ours)} fresh seeds, finalist 1 "
    if any(diverged):
        text += f"diverged {diverged[0]} times, and the start {diverged[1]} times. "
        if math.isnan(gain.high):
            return text.rstrip()
        text += "On the rest, it "
    both = ~np.isnan(ours - theirs)
    text += f"scored {ours[both].mean():.6g} against the start's {theirs[both].mean():.6g}: a gain of {gain.value:.6g} "
    return (
        text
        + f"(95% interval {gain.low:.6g} to {gain.high:.6g})"
        + ", which may be chance" * (gain.low <= 0 < gain.value)
        + "."
    )

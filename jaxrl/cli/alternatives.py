"""Noticing when a run has a clearly better policy than the final greedy one."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.evaluation.episodes import Evaluation
from jaxrl.interfaces.protocols import Policy
from jaxrl.training.results import Result

_STANDARD_ERRORS = 3.0
_LEAST_SHARE = 0.02  # Of the return's size: episodes that hardly vary would make any difference count.
_RECENT_ROWS = 5


def better_policies(
    result: Result[PyTree], final: Evaluation, evaluate: Callable[[Policy], Evaluation]
) -> Iterator[str]:
    """A line for each. Only one that the history already puts ahead is played, since that may cost real steps."""
    history = result.history
    scores = history.get("eval_return", np.array([]))
    if result.best_policy is not None and _is_ahead(np.nanmax(scores, initial=-np.inf), final):
        best = evaluate(result.best_policy)
        if _is_ahead(best.mean_return, final, best):
            where = "--best selects it" if result.folder else "with --out, it is kept as best.npz"
            yield f"An earlier checkpoint is better, with a mean return of {best.mean_return:.1f}; {where}."
    recent = history.get("episode_return", np.array([]))[-_RECENT_ROWS:]
    is_on_one_device = result.state is not None and result.settings["devices"] is None
    if is_on_one_device and len(recent) and _is_ahead(recent.mean(), final):
        exploring = result.agent.policy(result.state.learner, explore=True)
        if _is_ahead((stochastic := evaluate(exploring)).mean_return, final, stochastic):
            yield (
                f"The stochastic policy is better, with a mean return of {stochastic.mean_return:.1f}; "
                "in Python it is agent.policy(result.state.learner, explore=True)."
            )


def _is_ahead(score: float, final: Evaluation, *others: Evaluation) -> bool:
    """By more than the noise of these evaluations. One episode says nothing of that."""
    if min(len(each.returns) for each in (final, *others)) < 2:
        return False
    error = math.sqrt(sum(each.returns.var(ddof=1) / len(each.returns) for each in (final, *others)))
    return bool(score - final.mean_return > max(_STANDARD_ERRORS * error, _LEAST_SHARE * abs(final.mean_return)))

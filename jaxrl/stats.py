"""Comparing agents over several tasks and few seeds (Agarwal et al., 2021, https://arxiv.org/abs/2108.13264).

Scores are `[runs, tasks]` arrays, or `[runs]` for one task. A NaN is a run that diverged, and ranks lowest.
"""

from jaxrl.evaluation.stats import Estimate, bootstrap, iqm, normalize, performance_profile, probability_of_improvement
from jaxrl.evaluation.stats_table import table
from jaxrl.plots.stats_figures import plot_improvement, plot_iqm, plot_profiles

__all__ = [
    "Estimate",
    "bootstrap",
    "iqm",
    "normalize",
    "performance_profile",
    "plot_improvement",
    "plot_iqm",
    "plot_profiles",
    "probability_of_improvement",
    "table",
]

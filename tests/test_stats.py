"""Statistics over several tasks, against SciPy and arithmetic."""

import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

from jaxrl import stats

RNG = np.random.default_rng(0)
OURS, THEIRS = RNG.normal([0, 1, 5], 1, (10, 3)), RNG.normal([0, 0, 5], 1, (7, 3))


def test_the_iqm_and_its_stratified_interval_are_scipys():
    def pooled(*tasks, axis):
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)

    for confidence in (0.95, 0.5):
        # SciPy resamples each of several samples on its own, which makes them strata.
        expected = scipy.stats.bootstrap(OURS.T, pooled, method="percentile", confidence_level=confidence, rng=0)
        value, *ends = stats.bootstrap(stats.iqm, OURS, confidence=confidence)
        assert value == pytest.approx(scipy.stats.trim_mean(OURS.ravel(), 0.25))
        np.testing.assert_allclose(ends, expected.confidence_interval, atol=0.05)


def test_tasks_are_resampled_independently_of_each_other():
    """Resampling whole rows would always give 0."""
    assert stats.bootstrap(np.mean, [[-1.0, 1.0], [1.0, -1.0]]) == (0, -1, 1)


def test_the_probability_of_improvement_is_the_mean_mann_whitney_statistic():
    first, second = OURS.round(), THEIRS.round()  # With ties.
    expected = scipy.stats.mannwhitneyu(first, second).statistic.mean() / 70
    assert stats.probability_of_improvement(first, second) == pytest.approx(expected)
    assert stats.probability_of_improvement(second, first) == pytest.approx(1 - expected)


def test_a_profile_has_an_interval_at_each_threshold():
    found = stats.bootstrap(lambda scores: stats.performance_profile(scores, [-1, 0, 2]), [[0.0, 2.0], [1.0, 2.0]])
    assert np.array(found).tolist() == [[1, 0.75, 0], [1, 0.5, 0], [1, 1, 0]]


def test_a_run_that_diverged_ranks_lowest_and_one_run_has_no_interval():
    scores = [[np.nan, 1.0], [2.0, 9.0]]
    assert (stats.iqm(scores), stats.performance_profile(scores, -99)) == (1.5, 0.75)
    assert stats.probability_of_improvement([np.nan, 0.0], [np.nan, -9.0]) == 0.625
    np.testing.assert_array_equal(stats.bootstrap(stats.iqm, [[1.0, 3.0]]), [2, np.nan, np.nan])


def test_tables_escape_names_and_show_returns_beside_the_score():
    scores, options = {"a|b_%": [[0.25], [0.25]]}, {"tasks": ["[x]&y"], "returns": {"a|b_%": [[-12345.6]] * 2}}
    assert stats.table(scores, **options).splitlines() == [
        r"| Task           | a\|b_%                  |",
        r"|----------------|-------------------------|",
        r"| [x]&y          | -12350 [-12350, -12350] |",
        r"| Normalised IQM | 0.25 [0.25, 0.25]       |",
    ]
    lines = stats.table(scores, **options, format="latex").splitlines()
    assert lines[:3] == [r"\begin{tabular}{lr}", r"\toprule", r"Task & a\textbar{}b\_\% \\"]
    assert lines[4] == r"{[x]\&y} & $-$12350 [$-$12350, $-$12350] \\"
    assert "nan [nan, 1], 1 NaN" in stats.table({"a": [1.0, np.nan]}, tasks=["x"])


def test_the_figures_draw_the_estimates_and_their_intervals():
    scores, (first, second, third) = {"$a$": [0.0, 1.0], "b": [0.5, 0.5]}, Figure().subplots(3)
    stats.plot_iqm(scores, ax=first)
    assert [label.get_text() for label in first.get_yticklabels()] == [r"\$a\$", "b"]
    assert [line.get_xdata()[0] for line in first.lines] == [0.5, 0.5]
    assert [(bar.get_x(), bar.get_width()) for bar in first.patches] == [(0, 1), (0.5, 0)]
    stats.plot_profiles(scores, ax=second)
    assert [np.interp([0.25, 0.75], *line.get_data()).tolist() for line in second.lines] == [[0.5, 0.5], [1, 0]]
    stats.plot_improvement({"a": [1.0, 3.0], "b": [1.0, 2.0]}, ax=third)
    assert (third.get_yticklabels()[0].get_text(), third.lines[0].get_xdata()[0]) == ("a > b", 0.625)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.iqm(np.zeros((2, 2, 2))), r"shape \[runs, tasks\]"),
        (lambda: stats.iqm({"a": OURS}), "pick an agent"),
        (lambda: stats.normalize(OURS, low=[0, 0], high=1), "has 3 tasks"),
        (lambda: stats.normalize(OURS, low=[0, 1, 0], high=1), "above low"),
        (lambda: stats.probability_of_improvement(OURS, THEIRS[:, :1]), "the same tasks"),
        (lambda: stats.bootstrap(OURS, stats.iqm), "a statistic and then its scores"),
        (lambda: stats.bootstrap(stats.iqm, OURS, confidence=95), "between 0 and 1"),
        (lambda: stats.table({"a": OURS}, tasks=["x"]), "a name for each column"),
        (lambda: stats.plot_iqm(OURS), "must be a dict"),
    ],
)
def test_bad_scores_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

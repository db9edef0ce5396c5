import gzip
import itertools
import json
from collections import defaultdict
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.stats import pass_at_k, pass_power_k
from ageval.stats.intervals import Tally, Z, pass_at_each_k, pass_power_each_k, pass_rate, reported_ks, wilson
from ageval.stats.summary import summarize
from tests.support.files import public_data
from tests.support.simulation import SHAPES, coverage
from tests.support.stored_runs import header_of, results_of

TALLIES = st.integers(1, 12).flatmap(lambda n: st.builds(Tally, st.integers(0, n), st.just(n)))


@pytest.mark.parametrize(("c", "k"), list(itertools.product(range(6), range(1, 6))))
def test_the_estimators_are_the_share_of_subsets(c, k):
    subsets = list(itertools.combinations([True] * c + [False] * (5 - c), k))
    assert pass_at_k(5, c, k) == fmean(map(any, subsets))
    assert pass_power_k(5, c, k) == fmean(map(all, subsets))


def test_the_estimators_do_not_overflow():
    assert pass_at_k(5000, 1, 2500) == 0.5


@pytest.mark.parametrize("estimator", [pass_at_k, pass_power_k])
@pytest.mark.parametrize("arguments", [(3, 4, 1), (3, -1, 1), (3, 1, 0), (3, 1, 4), (0, 0, 1)])
def test_impossible_counts_are_refused(estimator, arguments):
    with pytest.raises(ValueError, match="must be from"):
        estimator(*arguments)


def test_wilson_agrees_with_scipy():
    from scipy.stats import binomtest, norm

    assert pytest.approx(norm.ppf(0.975)) == Z
    for passed, trials in [(0, 1), (0, 10), (3, 10), (17, 20), (500, 500)]:
        expected = binomtest(passed, trials).proportion_ci(method="wilson")
        assert wilson(passed / trials, trials) == pytest.approx(tuple(expected))


def test_tau_bench_gives_its_published_figures_and_the_standard_error_over_tasks():
    sketch = defaultdict(str)
    for record in json.loads(gzip.decompress(public_data("tau-bench-gpt-4o-airline.json.gz").read_bytes())):
        sketch[str(record["task_id"])] += "P" if record["reward"] == 1 else "F"
    summary = summarize(header_of(sketch), results_of(sketch))
    assert [round(figure.value, 3) for figure in summary.pass_power_k.values()] == [0.420, 0.273, 0.220, 0.200]
    assert [round(summary.pass_at_k[k].value, 3) for k in (2, 4)] == [0.567, 0.720]
    low, high = summary.pass_rate.ci95
    assert (high - low) / 2 / Z == pytest.approx(0.052, abs=0.002)


@pytest.mark.parametrize("passed", [0, 1])
def test_repeating_tasks_that_always_end_alike_adds_no_certainty(passed):
    assert pass_rate([Tally(50 * passed, 50)] * 10).ci95 == pytest.approx(wilson(passed, 10))


def test_one_stray_pass_does_not_narrow_the_interval():
    none, one = pass_rate([Tally(0, 5)] * 10), pass_rate([Tally(0, 5)] * 9 + [Tally(1, 5)])
    assert one.ci95[1] >= 0.85 * none.ci95[1]


def test_a_lone_task_has_the_interval_of_its_attempts():
    low, high = pass_rate([Tally(8, 10)]).ci95
    assert (low, high) == wilson(0.8, 10)
    assert pass_power_each_k([Tally(8, 10)])[2].ci95 == pytest.approx((low**2, high**2))


def test_tasks_with_too_few_attempts_are_left_out_of_a_k_and_counted():
    figure = pass_at_each_k([Tally(1, 1), Tally(0, 3), Tally(1, 3)])[3]
    assert (figure.value, figure.n_tasks, figure.incomplete_tasks) == (0.5, 2, 1)


def test_the_ks_reported():
    assert reported_ks([17]) == [1, 2, 3, 4, 5, 8, 10, 15, 16, 17]


@given(st.lists(TALLIES, min_size=1, max_size=8))
def test_every_interval_holds_its_figure_and_has_some_width(tasks):
    for figure in [pass_rate(tasks), *pass_at_each_k(tasks).values(), *pass_power_each_k(tasks).values()]:
        low, high = figure.ci95
        assert 0 <= low <= figure.value <= high <= 1
        assert low < high


@pytest.mark.parametrize(
    ("tasks", "attempts", "figure", "k"),
    [
        (10, 1, "pass rate", 1),
        (10, 5, "pass rate", 1),
        (50, 4, "pass rate", 1),
        (10, 4, "pass@k", 2),
        (20, 3, "pass^k", 3),
    ],
)
def test_intervals_cover_the_truth_about_95_percent_of_the_time(tasks, attempts, figure, k):
    covered = [coverage(shape, tasks, attempts, 400, figure, k) for shape in SHAPES]
    assert min(covered) >= 0.9
    assert 0.94 <= fmean(covered) <= 0.98

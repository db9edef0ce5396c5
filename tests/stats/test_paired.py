from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.stats import differences
from ageval.stats.intervals import Tally
from tests.support.simulation import SHAPES, difference_coverage, false_alarms, paired_difference, power

TALLIES = st.integers(1, 12).flatmap(lambda n: st.builds(Tally, st.integers(0, n), st.just(n)))
PASS, FAIL = Tally(1, 1), Tally(0, 1)


def flips(gained, lost, same):
    return [(FAIL, PASS)] * gained + [(PASS, FAIL)] * lost + [(PASS, PASS)] * same


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_17_of_20_against_18_of_20_is_inconclusive(lost):
    found = paired_difference(flips(lost + 1, lost, 19 - 2 * lost))
    assert (found.verdict, found.difference) == ("inconclusive", 0.05)


@pytest.mark.parametrize(("gained", "lost"), [(4, 0), (5, 0), (7, 1), (9, 2), (20, 10), (3, 2)])
def test_with_one_attempt_a_task_the_p_value_is_near_mcnemars_mid_p(gained, lost):
    from scipy.stats import binom

    mid_p = 2 * binom.cdf(lost, gained + lost, 0.5) - binom.pmf(lost, gained + lost, 0.5)
    assert paired_difference(flips(gained, lost, 10)).p_value == pytest.approx(mid_p, rel=0.2)


@pytest.mark.parametrize("pairs", [flips(7, 2, 11), flips(0, 0, 10), [(Tally(3, 10), Tally(11, 12))]])
def test_the_interval_ends_where_a_numerical_score_test_rejects(pairs, monkeypatch):
    """Finds the likeliest rates by search, as a check on the closed forms."""
    from scipy.optimize import minimize_scalar
    from scipy.special import xlogy

    def likeliest(log_likelihood, low, high):
        return minimize_scalar(lambda x: -log_likelihood(x), bounds=(low, high), options={"xatol": 1e-10}).x

    def paired_variance(d):
        gained, lost = pairs.count((FAIL, PASS)), pairs.count((PASS, FAIL))
        same = len(pairs) - gained - lost
        q = likeliest(
            lambda q: xlogy(gained, q + d) + xlogy(lost, q) + xlogy(same, 1 - 2 * q - d), max(0, -d), (1 - d) / 2
        )
        return (2 * q + d - d * d) / len(pairs)

    def unpaired_variance(d):
        p = likeliest(lambda p: xlogy(3, p) + xlogy(7, 1 - p) + xlogy(11, p + d) + xlogy(1, 1 - p - d), 0, 1 - d)
        return (p * (1 - p) / 10 + (p + d) * (1 - p - d) / 12) * 22 / 21

    monkeypatch.setattr(differences, "CONTINUITY", 0)
    found, variance = paired_difference(pairs), paired_variance if len(pairs) > 1 else unpaired_variance
    assert [abs(found.difference - end) / variance(end) ** 0.5 for end in found.ci95] == pytest.approx(
        [1.96, 1.96], abs=1e-3
    )


def test_identical_runs_do_not_prove_the_agents_equal():
    found = paired_difference(flips(0, 0, 10))
    assert (found.difference, found.p_value) == (0, 1)
    assert found.ci95[0] < -0.25 < 0.25 < found.ci95[1]


def test_pairing_finds_a_small_steady_gain_among_tasks_of_every_difficulty():
    assert paired_difference([(Tally(c, 10), Tally(c + 1, 10)) for c in range(10)]).verdict == "better"


def test_many_attempts_at_one_changed_task_are_not_many_tasks():
    steady, changed = (Tally(100, 100), Tally(100, 100)), (Tally(0, 100), Tally(100, 100))
    assert paired_difference([changed] + [steady] * 9).verdict == "inconclusive"
    assert paired_difference([changed]).verdict == "better"


@given(st.lists(st.tuples(TALLIES, TALLIES), min_size=1, max_size=4), st.integers(1, 8))
def test_verdict_interval_and_p_value_agree_and_swapping_the_runs_mirrors_them(some, times):
    pairs = some * times
    found, swapped = paired_difference(pairs), paired_difference([(b, a) for a, b in pairs])
    low, high = found.ci95
    assert -1 <= low <= found.difference <= high <= 1
    assert found.verdict == ("better" if low > 0 else "worse" if high < 0 else "inconclusive")
    assert (found.p_value < 0.05) == (found.verdict != "inconclusive")
    assert (swapped.p_value, *swapped.ci95) == pytest.approx((found.p_value, -high, -low), abs=1e-6)


@pytest.mark.parametrize(("tasks", "attempts"), [(1, 10), (10, 1), (10, 5), (30, 3)])
def test_equal_agents_are_called_different_at_most_about_5_percent_of_the_time(tasks, attempts):
    alarms = [false_alarms(shape, tasks, attempts, 300) for shape in SHAPES]
    assert max(alarms) <= 0.07
    assert fmean(alarms) <= 0.05


def test_nor_are_equal_agents_that_are_good_at_different_tasks():
    assert fmean(false_alarms(shape, 10, 5, 300, twins=False) for shape in SHAPES) <= 0.05


def test_a_real_difference_is_found_and_covered():
    assert power("uniform", 30, 3, 200) >= 0.85
    assert min(difference_coverage(shape, 10, 5, 200) for shape in SHAPES) >= 0.93

"""The tests that hold the suite fixed, against scipy and against published values."""

import random
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.stats import differences
from ageval.stats.boundary import Look
from ageval.stats.differences import Pair, corrected_p_values, exact_test, within_tasks
from ageval.stats.intervals import Tally, Z, mean_score_interval
from tests.support.simulation import evidence_of

TALLIES = st.integers(1, 12).flatmap(lambda n: st.builds(Tally, st.integers(0, n), st.just(n)))
SCORES = st.lists(st.integers(0, 20).map(lambda n: n / 20), min_size=1, max_size=5).map(tuple)


def pair_of(a, b):
    return Pair(*((1.0,) * passed + (0.0,) * (planned - passed) for passed, planned in (a, b)))


def test_it_is_the_cochran_mantel_haenszel_test(monkeypatch):
    from scipy.stats import chi2, hypergeom

    monkeypatch.setattr(differences, "CONTINUITY", 0)
    passes = [(2, 5), (7, 9), (0, 3), (5, 4), (10, 10)]
    chance = [hypergeom(20, a + b, 10) for a, b in passes[:-1]]
    excess = sum(b for _, b in passes[:-1]) - sum(task.mean() for task in chance)
    expected = chi2.sf(excess**2 / sum(task.var() for task in chance), 1)
    assert within_tasks([pair_of((a, 10), (b, 10)) for a, b in passes]).p_value == pytest.approx(expected)


def test_for_scores_its_variance_is_that_of_scipys_permutations(monkeypatch):
    from scipy.stats import permutation_test

    monkeypatch.setattr(differences, "PSEUDO_SPREAD", 0)
    pairs = [Pair((0.2, 0.9, 0.4), (0.5, 0.7, 1.0, 0.6)), Pair((0.1, 0.3), (0.3, 0.35, 0.8))]
    dealt = [permutation_test(pair[:2], lambda a, b: fmean(b) - fmean(a)).null_distribution for pair in pairs]
    assert within_tasks(pairs).variance(0) == pytest.approx(sum(task.var() for task in dealt) / 4)


@given(TALLIES, TALLIES)
def test_one_task_is_tested_as_by_fisher(a, b):
    from scipy.stats import fisher_exact

    table = [[side.passed, side.planned - side.passed] for side in (b, a)]
    assert exact_test(pair_of(a, b)).p_value == pytest.approx(fisher_exact(table, alternative="less").pvalue)


def test_one_tasks_scores_are_tested_at_their_median_and_matched_ones_by_their_signs():
    from scipy.stats import binomtest, fisher_exact, median_test

    a, b = (0.9, 0.8, 0.85, 0.3, 0.7, 0.95), (0.1, 0.2, 0.75, 0.4, 0.15, 0.25)
    assert exact_test(Pair(a, b)).p_value == pytest.approx(fisher_exact(median_test(b, a).table, "less").pvalue)
    assert exact_test(Pair(a, b, matched=True)).p_value == pytest.approx(binomtest(1, 6, alternative="less").pvalue)


def test_the_correction_counts_only_the_tasks_that_could_have_changed_as_much():
    broken, steady, noisy = (exact_test(pair_of((a, 4), (b, 4))) for a, b in ((4, 0), (4, 4), (2, 2)))
    assert dict(corrected_p_values([("x", broken), *[("y", steady)] * 50], 0.05)) == {"x": pytest.approx(1 / 70)}
    assert dict(corrected_p_values([("x", broken), *[("y", noisy)] * 2], 0.05)) == {"x": pytest.approx(3 / 70)}
    assert not dict(corrected_p_values([("x", broken), *[("y", noisy)] * 3], 0.05))


@given(st.lists(st.tuples(TALLIES, TALLIES), min_size=1, max_size=5), st.sampled_from([Look(), Look(2, 5)]))
def test_verdict_interval_and_p_value_agree_and_swapping_the_runs_mirrors_them(pairs, look):
    forth, back = evidence_of(pairs, look), evidence_of([(b, a) for a, b in pairs], look)
    found, swapped = (evidence.difference("pass_rate", "these_tasks") for evidence in (forth, back))
    low, high = found.ci95
    assert -1 <= low <= found.difference <= high <= 1
    assert found.verdict == ("better" if low > 0 else "worse" if high < 0 else "inconclusive")
    assert (found.p_value < 0.05) == (found.verdict != "inconclusive")
    assert (swapped.p_value, *swapped.ci95) == pytest.approx((found.p_value, -high, -low), abs=1e-6)
    assert forth.changed_tasks("worse") == back.changed_tasks("better")


@given(st.lists(st.builds(Pair, SCORES, SCORES, st.just(False)), min_size=1, max_size=5))
def test_for_scores_the_interval_holds_zero_exactly_when_the_test_accepts_it(pairs):
    test = within_tasks(pairs)
    low, high = test.interval(Z)
    assert -1 <= low <= test.observed <= high <= 1
    assert (low <= 0 <= high) == (abs(test.z()) <= Z)


@pytest.mark.parametrize("shape", [(0.3, 0.3), (5, 2), (40, 4)])
def test_the_intervals_of_scores_cover_the_truth(shape):
    rng, mean, trials = random.Random(1), shape[0] / sum(shape), range(300)

    def scores(scale=1.0):
        return tuple(scale * rng.betavariate(*shape) for _ in range(3))

    intervals = [mean_score_interval([scores() for _ in range(8)]) for _ in trials]
    assert fmean(low <= mean <= high for low, high in intervals) >= 0.93
    tests = [within_tasks([Pair(scores(), scores(0.8)) for _ in range(8)]) for _ in trials]
    assert fmean(abs(test.z(-0.2 * mean)) <= Z for test in tests) >= 0.93


@pytest.mark.parametrize(("looks", "alpha"), [(2, 0.05), (4, 0.05), (5, 0.01)])
def test_the_boundary_is_crossed_as_often_as_scipy_says(looks, alpha):
    import numpy as np
    from scipy.stats import multivariate_normal

    bounds = np.array([Look(rounds, looks).critical_value(alpha) for rounds in range(1, looks + 1)])
    correlation = np.eye(looks)
    for early, late in combinations(range(looks), 2):
        correlation[early, late] = correlation[late, early] = ((early + 1) / (late + 1)) ** 0.5
    inside = multivariate_normal(cov=correlation, seed=1).cdf(bounds, lower_limit=-bounds)
    assert 1 - inside == pytest.approx(alpha, abs=2e-4)
    assert bounds[0] / bounds[-1] == pytest.approx(looks**0.25)
    assert Look(1, looks).p_value(bounds[0]) == pytest.approx(alpha, abs=1e-5)

"""The tests that tell two sets of attempts apart: over tasks like these, on these tasks, and task by task.

Every value is from 0 to 1: a pass or a failure, or a score.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from math import acos, comb, copysign, cos, erfc, fsum, inf, pi, sqrt
from statistics import fmean
from typing import NamedTuple

PSEUDO_FLIPS = 0.1
"""Flipped tasks that are added to the variance only, because a few small changes may hide a large one."""
PSEUDO_SPREAD = 0.01
"""Added to the scores' sum of squares, so that scores that happen to agree do not give an interval of no width."""
CONTINUITY = 0.25
"""A correction, in attempts, that brings the normal approximation near the exact mid-p value when few tasks differ."""


class Pair(NamedTuple):
    """One task's values in run A and in run B. Both are empty if the runs hold the very same attempts."""

    a: tuple[float, ...]
    b: tuple[float, ...]
    matched: bool = False
    """The values are those of the same attempts in the same order, scored twice."""

    @property
    def change(self) -> float:
        return fmean(self.b) - fmean(self.a) if self.a else 0.0

    @property
    def null_variance(self) -> float:
        """Return the variance of `change` over all ways to deal the task's values out to the two runs."""
        values = self.a + self.b
        return _sum_of_squares(values) / (len(values) - 1) * (1 / len(self.a) + 1 / len(self.b))


class ScoreTest(NamedTuple):
    """A test of a difference. Its interval holds every difference that it does not reject, so the two agree."""

    observed: float
    variance: Callable[[float], float]
    """Gives the variance of `observed` for a true difference."""
    correction: float

    def z(self, difference: float = 0.0) -> float:
        """Return how many standard errors `observed` lies above `difference`."""
        gap, spread = abs(self.observed - difference) - self.correction, self.variance(difference)
        return 0.0 if gap <= 0 else copysign(gap / sqrt(spread) if spread > 0 else inf, self.observed - difference)

    @property
    def p_value(self) -> float:
        return erfc(abs(self.z()) / sqrt(2))

    def interval(self, critical_value: float) -> tuple[float, float]:
        def bound(rejected: float) -> float:
            accepted = self.observed
            for _ in range(50):
                middle = (accepted + rejected) / 2
                accepted, rejected = (accepted, middle) if abs(self.z(middle)) > critical_value else (middle, rejected)
            return accepted

        return bound(-1.0), bound(1.0)


def over_tasks(pairs: Sequence[Pair]) -> ScoreTest:
    """Test the mean change on tasks like these, by Tango's score test.

    With one attempt for each task this is McNemar's test. With more, a task that moved part of the way counts as
    part of a flip, and the variance shrinks as the changes do. A single task is compared attempt against attempt.
    """
    if len(pairs) == 1:
        return within_tasks(pairs)
    changes = [pair.change for pair in pairs]
    # With unequal attempts, chance gives many small changes one way and a rare large one the other way. Until a large
    # one is seen the changes look steady, so their spread is taken to be at least what the attempts themselves show.
    unequal = [pair for pair in pairs if len(pair.a) != len(pair.b)]
    unseen = max(0.0, sum(pair.null_variance - pair.change**2 for pair in unequal))
    return ScoreTest(round(fmean(changes), 15), _paired_variance(changes, unseen), _correction(pairs))


def within_tasks(pairs: Sequence[Pair]) -> ScoreTest:
    """Test the mean change on these very tasks, by Miettinen and Nurminen's score test with tasks as strata.

    At a difference of zero, with as many attempts at each task, this is the Cochran-Mantel-Haenszel test. Scores vary
    less than passes and failures with the same mean, and the variance is scaled down by as much.
    """
    independent = [pair for pair in pairs if pair.a and not pair.matched]
    strata = Counter((fmean(a), len(a), fmean(b), len(b)) for a, b, _ in independent)
    matched = [_paired_variance([y - x for x, y in zip(a, b, strict=True)]) for a, b, same in pairs if same]
    dispersion = _dispersion(independent)
    tested = len(independent) + len(matched)

    def variance(difference: float) -> float:
        # Tasks that hold the same attempts cannot differ, so the others must carry the whole difference.
        each = difference * len(pairs) / max(tested, 1)
        if abs(each) >= 1:
            return 0.0
        total = dispersion * sum(count * _unpaired_variance(*stratum, each) for stratum, count in strata.items())
        return (total + sum(of_task(each) for of_task in matched)) / len(pairs) ** 2

    return ScoreTest(round(fmean(pair.change for pair in pairs), 15), variance, dispersion * _correction(pairs))


def _dispersion(pairs: Sequence[Pair]) -> float:
    """Return the variance that these values give, over the variance that passes and failures would give."""
    if all(value in (0, 1) for a, b, _ in pairs for value in a + b):
        return 1.0
    as_passes = fsum(_unpaired_variance(fmean(a), len(a), fmean(b), len(b), 0) for a, b, _ in pairs)
    added = PSEUDO_SPREAD * fmean((1 / len(a) + 1 / len(b)) / (len(a + b) - 1) for a, b, _ in pairs)
    return (fsum(pair.null_variance for pair in pairs) + added) / (as_passes + added)


def _correction(pairs: Sequence[Pair]) -> float:
    return CONTINUITY / len(pairs) / min((min(len(a), len(b)) for a, b, _ in pairs if a), default=inf)


def _sum_of_squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return fsum((value - mean) ** 2 for value in values)


def _paired_variance(changes: Sequence[float], unseen: float = 0.0) -> Callable[[float], float]:
    count = len(changes)
    gained, lost = sum(max(change, 0) for change in changes), sum(max(-change, 0) for change in changes)
    dispersion = (sum(change * change for change in changes) + unseen + PSEUDO_FLIPS) / (gained + lost + PSEUDO_FLIPS)

    def variance(difference: float) -> float:
        linear = (2 * count - gained + lost) * difference - gained - lost
        discriminant = linear * linear + 8 * count * lost * difference * (1 - difference)
        likeliest_loss = (sqrt(max(0.0, discriminant)) - linear) / (4 * count)
        return dispersion * (2 * likeliest_loss + difference * (1 - difference)) / count

    return variance


def _unpaired_variance(rate_a: float, count_a: int, rate_b: float, count_b: int, difference: float) -> float:
    ratio, count = count_a / count_b, count_a + count_b
    if difference == 0:
        p_b = (rate_a * count_a + rate_b * count_b) / count
    else:  # The likeliest rate of B, given the difference, is a root of this cubic.
        x2 = -(1 + ratio + rate_b + ratio * rate_a + difference * (ratio + 2)) / (1 + ratio)
        x1 = (difference**2 + difference * (2 * rate_b + ratio + 1) + rate_b + ratio * rate_a) / (1 + ratio)
        x0 = -rate_b * difference * (1 + difference) / (1 + ratio)
        v = x2**3 / 27 - x2 * x1 / 6 + x0 / 2
        u = copysign(sqrt(max(0.0, x2**2 / 9 - x1 / 3)), v)
        angle = (pi + acos(min(1.0, v / u**3))) / 3 if u**3 else 0.0
        p_b = 2 * u * cos(angle) - x2 / 3
    p_a = p_b - difference
    return (p_a * (1 - p_a) / count_a + p_b * (1 - p_b) / count_b) * count / (count - 1)


class ExactTest(NamedTuple):
    """A one-sided exact test of whether B is below A at one task."""

    p_value: float
    attainable: tuple[float, ...]
    """Every p-value that the task's values could have given, in ascending order."""


@lru_cache(maxsize=4096)
def exact_test(pair: Pair) -> ExactTest:
    """Test one task by Fisher's exact test, or by the sign test if its attempts are matched.

    Scores are first cut into high and low, as evenly as they allow. That makes it Mood's median test.
    """
    if pair.matched:
        rose = [y > x for x, y in zip(pair.a, pair.b, strict=True) if x != y]
        tails = _sign_tails(len(rose))
        return ExactTest(tails[sum(rose)], tails)
    values = sorted(pair.a + pair.b)
    cut = min(dict.fromkeys(values), key=lambda value: abs(2 * bisect_right(values, value) - len(values)), default=0.0)
    high_a, high_b = (sum(value > cut for value in side) for side in (pair.a, pair.b))
    tails = _fisher_tails(len(pair.a), len(pair.b), high_a + high_b)
    return ExactTest(tails[high_b], tails)


def corrected_p_values(tests: Iterable[tuple[str, ExactTest]], limit: float) -> Iterator[tuple[str, float]]:
    """Yield the names whose p-value is within `limit` once it is corrected for the number of tests, and that value.

    This is Holm's method for discrete tests. Each test adds only the chance that it had of a p-value as small, so a
    task that always passes costs the others nothing.
    """
    ordered = sorted(tests, key=lambda named: named[1].p_value)
    remaining, corrected = Counter(test.attainable for _, test in ordered), 0.0
    for name, test in ordered:
        reached = ((tails, bisect_right(tails, test.p_value * (1 + 1e-9))) for tails in remaining)
        corrected = max(corrected, sum(remaining[tails] * tails[index - 1] for tails, index in reached if index))
        if corrected > limit:
            return
        yield name, corrected
        remaining[test.attainable] -= 1


@lru_cache(maxsize=1024)
def _fisher_tails(count_a: int, count_b: int, high: int) -> tuple[float, ...]:
    return _tails([comb(count_b, in_b) * comb(count_a, high - in_b) for in_b in range(high + 1)])


def _sign_tails(changed: int) -> tuple[float, ...]:
    return _tails([comb(changed, rose) for rose in range(changed + 1)])


def _tails(ways: Sequence[int]) -> tuple[float, ...]:
    total = sum(ways)
    return tuple(so_far / total for so_far in accumulate(ways))

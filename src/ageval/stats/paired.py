"""Is B's pass rate above A's on the same tasks?

The interval holds every difference that the test does not reject, and the p-value is the test's at a difference of
zero. So the verdict, the interval and the p-value cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import acos, copysign, cos, erfc, inf, pi, sqrt
from typing import Literal, NamedTuple

from ageval.stats.intervals import Interval, Tally, Z

Verdict = Literal["better", "worse", "inconclusive"]
PSEUDO_FLIPS = 0.1
"""Flipped tasks that are added to the variance only, because a few small changes may hide a large one."""
CONTINUITY = 0.25
"""A correction, in attempts, that brings the normal approximation near the exact mid-p value when few tasks differ."""
MIN_TASKS = 5
"""With fewer, even a flip of every task from fail to pass is hardly significant, or not at all."""


class Difference(NamedTuple):
    value: float
    ci95: Interval
    p_value: float
    verdict: Verdict


def paired_difference(pairs: Sequence[tuple[Tally, Tally]]) -> Difference:
    """Test the mean over tasks of B's rate minus A's, by Tango's score test.

    With one attempt for each task this is McNemar's test. With more, a task that moved part of the way counts as
    part of a flip, and the variance shrinks as the changes do. A single task is compared attempt against attempt.

    The interval holds every difference that the test does not reject, and the p-value is the test's at a difference
    of zero. So the verdict, the interval and the p-value cannot disagree.
    """
    if len(pairs) == 1:
        return _between_attempts(*pairs[0])
    changes = [b.passed / b.planned - a.passed / a.planned for a, b in pairs]
    tasks = len(changes)
    gained, lost = sum(max(change, 0) for change in changes), sum(max(-change, 0) for change in changes)
    dispersion = (sum(change * change for change in changes) + PSEUDO_FLIPS) / (gained + lost + PSEUDO_FLIPS)

    def variance(difference: float) -> float:
        linear = (2 * tasks - gained + lost) * difference - gained - lost
        discriminant = linear * linear + 8 * tasks * lost * difference * (1 - difference)
        likeliest_loss = (sqrt(max(0.0, discriminant)) - linear) / (4 * tasks)
        return dispersion * (2 * likeliest_loss + difference * (1 - difference)) / tasks

    step = 1 / (tasks * min(tally.planned for pair in pairs for tally in pair))
    return _score_test(round((gained - lost) / tasks, 15), variance, step)


def _between_attempts(a: Tally, b: Tally) -> Difference:
    """Compare two independent rates by Miettinen and Nurminen's score test."""
    rate_a, rate_b, ratio = a.passed / a.planned, b.passed / b.planned, a.planned / b.planned
    attempts = a.planned + b.planned

    def variance(difference: float) -> float:
        # The likeliest rate of B, given the difference, is a root of this cubic.
        x2 = -(1 + ratio + rate_b + ratio * rate_a + difference * (ratio + 2)) / (1 + ratio)
        x1 = (difference**2 + difference * (2 * rate_b + ratio + 1) + rate_b + ratio * rate_a) / (1 + ratio)
        x0 = -rate_b * difference * (1 + difference) / (1 + ratio)
        v = x2**3 / 27 - x2 * x1 / 6 + x0 / 2
        u = copysign(sqrt(max(0.0, x2**2 / 9 - x1 / 3)), v)
        angle = (pi + acos(min(1.0, v / u**3))) / 3 if u**3 else 0.0
        p_b = 2 * u * cos(angle) - x2 / 3
        p_a = p_b - difference
        return (p_a * (1 - p_a) / a.planned + p_b * (1 - p_b) / b.planned) * attempts / (attempts - 1)

    return _score_test(rate_b - rate_a, variance, 1 / min(a.planned, b.planned))


def _score_test(observed: float, variance: Callable[[float], float], step: float) -> Difference:
    """Invert a score test to get an interval, a p-value and a verdict.

    `variance(d)` is the variance of `observed` if the true difference is d. One attempt moves `observed` by `step`.
    """

    def distance(difference: float) -> float:
        gap, spread = abs(observed - difference) - CONTINUITY * step, variance(difference)
        return 0.0 if gap <= 0 else gap / sqrt(spread) if spread > 0 else inf

    def bound(rejected: float) -> float:
        accepted = observed
        for _ in range(50):
            middle = (accepted + rejected) / 2
            accepted, rejected = (accepted, middle) if distance(middle) > Z else (middle, rejected)
        return accepted

    z = distance(0.0)
    verdict: Verdict = "inconclusive" if z <= Z else "better" if observed > 0 else "worse"
    return Difference(observed, (bound(-1.0), bound(1.0)), erfc(z / sqrt(2)), verdict)

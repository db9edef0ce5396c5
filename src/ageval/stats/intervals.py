"""95% intervals that take the task as the unit.

Attempts at one task tend to end alike, so they carry less information than the same number of tasks. Each interval
is Wilson's, computed for the effective sample size.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from math import fsum, sqrt
from typing import NamedTuple

from ageval.stats import pass_at_k, pass_power_k
from ageval.transcript import Record

Z = 1.959963984540054
"""The normal distribution's 97.5th percentile."""
PSEUDO_COUNT = 0.5
"""Tasks added at 0% and at 100% to the variance only, so that a few tasks that happen to agree do not look certain."""

Interval = tuple[float, float]


class Tally(NamedTuple):
    """How many of one task's attempts passed."""

    passed: int
    planned: int


class Estimate(Record):
    value: float
    ci95: Interval


class AtK(Estimate):
    n_tasks: int
    incomplete_tasks: int
    """The number of tasks with fewer than k attempts, which the figure leaves out."""


def wilson(rate: float, trials: float) -> Interval:
    """Return Wilson's 95% score interval for a rate."""
    if not trials:
        return 0.0, 1.0
    pull = Z * Z / trials
    centre = (rate + pull / 2) / (1 + pull)
    margin = sqrt(pull * rate * (1 - rate) + pull * pull / 4) / (1 + pull)
    return (max(0.0, centre - margin) if rate > 0 else 0.0), (min(1.0, centre + margin) if rate < 1 else 1.0)


def pass_rate(tasks: Sequence[Tally]) -> Estimate:
    """Estimate the share of planned attempts that pass.

    A single task has no variance between tasks, so its interval describes that task alone.
    """
    planned = sum(task.planned for task in tasks)
    rate = sum(task.passed for task in tasks) / planned if planned else 0.0
    tasks = [task for task in tasks if task.planned]
    if len(tasks) < 2:
        return Estimate(value=rate, ci95=wilson(rate, planned))
    rates, weights = [task.passed / task.planned for task in tasks], [task.planned for task in tasks]
    return Estimate(value=rate, ci95=wilson(rate, min(planned, _effective_sample_size(rates, weights))))


def score_range(scores: Collection[float]) -> tuple[float, float]:
    """Return the lowest score and the width of the scale, which is 0 to 1 unless some score lies outside that."""
    lowest = min(0.0, min(scores, default=0.0))
    return lowest, max(1.0, max(scores, default=1.0)) - lowest


def mean_score_interval(tasks: Sequence[Sequence[float]]) -> Interval:
    """Return the interval of the mean over tasks, given each task's scores. A single task's is over its attempts."""
    scores = [score for task in tasks for score in task]
    if not scores:
        return 0.0, 1.0
    lowest, span = score_range(scores)
    units = scores if len(tasks) == 1 else [fsum(task) / max(len(task), 1) for task in tasks]
    values = [min(1.0, max(0.0, (unit - lowest) / span)) for unit in units]
    trials = _effective_sample_size(values, [1] * len(values))
    low, high = wilson(fsum(values) / len(values), min(trials, len(scores)) if set(scores) <= {0, 1} else trials)
    return lowest + low * span, lowest + high * span


def pass_at_each_k(tasks: Sequence[Tally]) -> dict[int, AtK]:
    return {k: _at_k(tasks, k, pass_at_k, lambda p, k: 1 - (1 - p) ** k) for k in reported_ks(t.planned for t in tasks)}


def pass_power_each_k(tasks: Sequence[Tally]) -> dict[int, AtK]:
    return {k: _at_k(tasks, k, pass_power_k, pow) for k in reported_ks(task.planned for task in tasks)}


def reported_ks(attempts: Iterable[int]) -> list[int]:
    """Choose the values of k to report, up to the largest number of attempts.

    They are 1 to 5, the powers of two, the multiples of five, and each task's own number of attempts.
    """
    counts = set(attempts)
    max_k = max(counts, default=0)
    return [k for k in range(1, max_k + 1) if k < 5 or k % 5 == 0 or k.bit_count() == 1 or k in counts]


def _at_k(
    tasks: Sequence[Tally],
    k: int,
    estimator: Callable[[int, int, int], float],
    of_rate: Callable[[float, int], float],
) -> AtK:
    alike = Counter(task for task in tasks if task.planned >= k)
    values = [value for task, count in alike.items() for value in [estimator(task.planned, task.passed, k)] * count]
    mean = fsum(values) / len(values)
    if len(values) == 1:
        low, high = (of_rate(end, k) for end in pass_rate(list(alike)).ci95)
    else:
        attempts = sum(task.planned for task in alike.elements())
        low, high = wilson(mean, min(attempts, _effective_sample_size(values, [1] * len(values))))
    ci95 = min(low, mean), max(high, mean)
    return AtK(value=mean, ci95=ci95, n_tasks=len(values), incomplete_tasks=len(tasks) - len(values))


def _effective_sample_size(values: Sequence[float], weights: Sequence[int]) -> float:
    """Return how many independent pass-or-fail trials would give a mean as precise as that of these tasks.

    Tasks that are all at 0 or 1 count as one trial each. The less the tasks vary, the more trials they count as.
    """
    total = sum(weights)
    tasks = total * total / sum(weight * weight for weight in weights)
    shares = [weight * tasks / total for weight in weights]
    size = tasks + 2 * PSEUDO_COUNT
    mean = (sum(share * value for share, value in zip(shares, values, strict=True)) + PSEUDO_COUNT) / size
    within = sum(share * value * (1 - value) for share, value in zip(shares, values, strict=True)) / size
    return tasks / (1 - within / (mean * (1 - mean)))

"""Decides when a comparison has had enough attempts, and says beforehand what it could detect."""

from collections.abc import Mapping, Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean
from typing import Literal

from ageval.records.models import AttemptResult
from ageval.stats.boundary import ALPHA, Look
from ageval.stats.differences import CONTINUITY
from ageval.stats.evidence import Attempts, Evidence, Sample
from ageval.stats.intervals import Z

StoppingOutcome = Literal["decided", "hopeless", "exhausted"]
POWER = 0.8
"""The chance with which a detectable difference is found."""
HOPELESS_CHANCE = 0.05
"""A comparison is given up if, at its present trend, it has less than this chance to end in a verdict."""
MIN_SHARE = 0.4
"""The share of the rounds before which a trend is too uncertain to give up on."""
SUSPECT_P_VALUE = 0.02
"""A single task that has moved this much keeps the comparison going, since it may be broken."""


def stopping_outcome(arms: Sequence[Sequence[AttemptResult]], rounds: int, max_rounds: int) -> StoppingOutcome | None:
    """Say why the arms should stop after this complete round, or return None if they should go on.

    The first arm is the baseline. They stop once each other arm clearly differs from it, or is unlikely ever to.
    """
    samples = [Sample(results) for results in arms]
    planned = {task_id: rounds for sample in samples for task_id in sample.task_ids}
    return outcome_at([sample.attempts(planned) for sample in samples], Look(rounds, max_rounds))


def outcome_at(arms: Sequence[Mapping[str, Attempts]], look: Look) -> StoppingOutcome | None:
    is_last = look.rounds >= look.max_rounds
    if not arms[0] or not (is_last or look.is_scheduled):
        return "exhausted" if is_last else None
    alpha = ALPHA / comb(len(arms), 2)  # The ranking that follows is corrected for every pair of arms.
    comparisons = [Evidence(arms[0], arm, look, alpha=alpha) for arm in arms[1:]]
    still_open = [evidence for evidence in comparisons if not _is_clear(evidence)]
    if not still_open:
        return "decided"
    if is_last:
        return "exhausted"
    if not all(_is_hopeless(evidence, alpha) for evidence in still_open):
        return None
    return "decided" if len(still_open) < len(comparisons) else "hopeless"


def _is_clear(evidence: Evidence) -> bool:
    return bool(evidence.findings) and not evidence.depends_on_errors


def _is_hopeless(evidence: Evidence, alpha: float) -> bool:
    """Apply the rule of conditional power. Giving up can only lower the chance of a false alarm."""
    look = evidence.look
    if look.share < MIN_SHARE:
        return False
    needed = look._replace(rounds=look.max_rounds).critical_value(alpha)
    for counting in evidence.countings:
        trend = max(abs(counting.tests[measure, "these_tasks"].z()) for measure in evidence.measures) / sqrt(look.share)
        if NormalDist().cdf((trend - needed) / sqrt(1 - look.share)) >= HOPELESS_CHANCE:
            return False
        single_tasks = counting.exact_tests("worse") | counting.exact_tests("better")
        if any(test.p_value < SUSPECT_P_VALUE for _, test in single_tasks):
            return False
    return True


def detectable_difference(tasks: int, attempts: int, pass_rates: Sequence[float] | None = None) -> float | None:
    """Return the smallest change of the pass rate on these tasks that two such runs would find four times in five.

    `pass_rates` are the tasks' rates in earlier runs. Without them every task is taken to be as noisy as a task can
    be. The result is None if not even the largest possible change would be found.
    """
    if tasks < 1 or attempts < 1:
        return None

    def is_found(pairs: Sequence[tuple[float, float]]) -> bool:
        noise = fmean(a * (1 - a) + b * (1 - b) for a, b in pairs)
        # The test's own variance pools both runs, so it grows with the change.
        pooled = noise + fmean((b - a) ** 2 for a, b in pairs) * attempts / (2 * attempts - 1)
        gap = abs(fmean(b - a for a, b in pairs)) - CONTINUITY / (tasks * attempts)
        return gap * sqrt(tasks * attempts) > Z * sqrt(pooled) + NormalDist().inv_cdf(POWER) * sqrt(noise)

    for share in (step / 1000 for step in range(1, 1001)):
        if pass_rates:  # Each task moves by this share of the way to the end that is further from the mean.
            end = float(fmean(pass_rates) < 0.5)
            pairs = [(rate, rate + share * (end - rate)) for rate in pass_rates]
        else:
            pairs = [((1 - share) / 2, (1 + share) / 2)]
        if is_found(pairs):
            return round(abs(fmean(b - a for a, b in pairs)), 3)
    return None

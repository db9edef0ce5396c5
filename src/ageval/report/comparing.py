"""A comparison in words, for the terminal and the page alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ageval.errors import abbreviated_list
from ageval.report.phrases import MAX_NAMES_LISTED, interval_of
from ageval.report.words import count, duration, money, points, short_digest

if TYPE_CHECKING:
    from ageval.stats.comparison import Comparison, Flip
    from ageval.stats.summary import RunSummary

VERDICTS = {"better": "B is better than A", "worse": "B is worse than A", "inconclusive": "No clear difference"}


def comparison_headline(comparison: Comparison) -> str:
    tasks = count(len(comparison.a.tasks), "task")
    return f"{VERDICTS[comparison.verdict]}: {points(comparison.difference)} points over {tasks}"


def certainty(comparison: Comparison) -> str:
    low, high = map(points, comparison.ci95)
    return f"95% interval {low} to {high} points, p-value {p_value(comparison.p_value)}"


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def side_note(side: RunSummary) -> str:
    return f"interval {interval_of(side.pass_rate)}, cost {money(side.usage.cost_usd)}, time {duration(side.seconds)}"


def greatest_flips(comparison: Comparison, limit: int) -> list[Flip]:
    """Return the `limit` largest changes, ordered from the greatest loss to the greatest gain."""
    greatest = sorted(comparison.flipped, key=lambda flip: -abs(flip.difference))[:limit]
    return sorted(greatest, key=lambda flip: flip.difference)


def setup_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """Return each setting that differs, with its value in A and in B."""
    rows = []
    for difference in comparison.setup_differences:
        where = f" (in {abbreviated_list(difference.tasks, MAX_NAMES_LISTED)})" if difference.tasks else ""
        rows.append((difference.name + where, _setting(difference.a), _setting(difference.b)))
    return rows


def _setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else short_digest(str(value))

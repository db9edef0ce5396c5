"""The parts of a record in words, the same in every format."""

from __future__ import annotations

from typing import NamedTuple

from ageval.records.attempt import AttemptResult, Isolation
from ageval.records.run import Setup
from ageval.report.words import abridged, count, duration, money, percent
from ageval.stats.intervals import Estimate
from ageval.stats.summary import Counts

MAX_REASON_LENGTH = 300
MAX_NAMES_LISTED = 4
_SCORING = {
    "separate_container": "scored in a separate container",
    "agent_container": "scored in the agent's container",
    "separate_process": "scored in a separate process",
}


class UsedEnvironment(NamedTuple):
    """Where an attempt ran, and where it was scored."""

    environment: str
    network: str
    sandboxed: bool
    scored_in: str | None

    @classmethod
    def of(cls, isolation: Isolation) -> UsedEnvironment:
        return cls(isolation.environment, isolation.network, isolation.is_sandboxed, isolation.scored_in)

    def __str__(self) -> str:
        if not self.sandboxed:
            parts = [f"{self.environment} (no isolation)"]
        else:
            network = "no network" if self.network == "none" else f"network {self.network}" if self.network else ""
            parts = [self.environment, network]
        return ", ".join(filter(None, [*parts, _SCORING.get(self.scored_in or "")]))


def score_of(counts: Counts) -> str:
    """Format counts as in `8 of 10, 2 errors`. Attempts that did not pass are always mentioned."""
    parts = [
        f"{counts.passed:,} of {counts.planned:,}",
        counts.errors and count(counts.errors, "error"),
        counts.failed and f"{counts.failed:,} failed",
        counts.unfinished and f"{counts.unfinished:,} unfinished",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def interval_of(estimate: Estimate) -> str:
    return " to ".join(map(percent, estimate.ci95))


def reason_of(result: AttemptResult) -> str:
    if result.reason or result.status == "PASS":
        return result.reason
    if result.error:
        return f"{result.error.title}: {result.error.message}"
    return f"reached the limit {result.limit}" if result.limit else "no reason was given"


def brief_reason_of(result: AttemptResult) -> str:
    return abridged(reason_of(result), MAX_REASON_LENGTH)


def figures_of(result: AttemptResult) -> list[str]:
    usage = result.usage
    figures = [
        result.label or "",
        "" if result.score is None else f"score {result.score:g}",
        f"reached the limit {result.limit}" if result.limit else "",
        duration(result.seconds),
        count(usage.calls, "model call") if usage.calls else "",
        count(usage.total_tokens, "token") if usage.total_tokens else "",
        "cost unknown" if usage.cost_usd is None else money(usage.cost_usd) if usage.cost_usd else "",
        f"after {count(result.retry, 'error')}" if result.retry else "",
    ]
    return list(filter(None, figures))


def model_of(setup: Setup) -> str | None:
    return "scripted" if setup.scripted else setup.model

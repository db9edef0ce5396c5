"""A run that nobody will look at again, and so need not wait for the disk."""

from __future__ import annotations

from ageval.models.limits import Budget, Metered
from ageval.records.models import Attempt, AttemptResult, Slot
from ageval.runs.case_suite import CaseSuite
from ageval.runs.lifecycle import header_for, require_models
from ageval.runs.scheduler import Observer, schedule
from ageval.runs.suite import Assignment
from ageval.stats.summary import RunSummary, summarize


async def run_unrecorded(
    suite: CaseSuite, *, concurrency: int, observer: Observer, budget: float | None, min_pass_rate: float | None
) -> RunSummary:
    """Raises `RunStopped`, since there is nothing to resume."""
    require_models(suite, budget)
    header = header_for(suite, min_pass_rate=min_pass_rate, status="finished")
    purse = None if budget is None else Budget(budget)
    results: list[AttemptResult] = []

    async def perform(slot: Slot) -> Attempt:
        assignment = Assignment(header.id, slot, lambda model: Metered(model, budget=purse) if purse else model)
        attempt = await suite.attempt(assignment)
        results.append(attempt.result)
        return attempt

    observer.run_began(header, ())
    await schedule(suite.pacing.slots(), perform, None, concurrency=concurrency, observer=observer)
    return summarize(header, results)

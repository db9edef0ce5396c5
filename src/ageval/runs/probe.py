"""Everything that a run checks before it pays for anything, and its images too."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from ageval.attempt.plan import Plan
from ageval.attempt.venue import Venue
from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import AttemptError, Location, Problem, Problems
from ageval.records.store import new_run_id
from ageval.runs.lifecycle import require_models
from ageval.runs.task_suite import TaskSuite


async def probe_suite(suite: TaskSuite, *, budget: float | None) -> dict[str, object]:
    """What the run would use. Raises `InputError` with all that is missing."""
    problems, venue = Problems(), Venue(new_run_id())
    with problems.gathering():
        require_models(suite, budget)
    distinct = {(spec.image, spec.installs): (plan, spec) for plan in suite.plans.values() for spec in _specs(plan)}
    gate = asyncio.Semaphore(suite.concurrency)

    async def try_out(plan: Plan, spec: EnvironmentSpec) -> None:
        async with gate:
            try:
                venue.release(await venue.start(spec))
            except AttemptError as error:
                fix = "mend the Dockerfile or the environment's options, or make the image available to the engine"
                problems.add(Problem(error.message, fix, Location(plan.task.folder), error.title))

    try:
        await asyncio.gather(*(try_out(*each) for each in distinct.values()))
    finally:
        await venue.close()
    problems.raise_if_any()
    setups = [task.setup for task in suite.tasks]
    return {
        "dataset": suite.source.name,
        "tasks": len(suite.tasks),
        "attempts": sum(task.attempts for task in suite.tasks),
        "environment": setups[0].environment,
        "agents": sorted({setup.agent for setup in setups}),
        "models": sorted({settings.name for settings in suite.live_models()}),
        "lock": suite.source.lock,
    }


def _specs(plan: Plan) -> Iterator[EnvironmentSpec]:
    yield from (plan.environment, plan.scoring, *plan.named_scoring.values())

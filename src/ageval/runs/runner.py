"""Who makes a run's attempts: this process, or the workers of a cluster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ageval.attempt.context import AttemptHooks, RunResources
from ageval.attempt.pipeline import regrade_attempt, run_attempt
from ageval.models.limits import Budget, Metered
from ageval.models.live import check_ready
from ageval.models.protocol import Model
from ageval.records.models import Attempt, Slot
from ageval.sources.planner import RunPlan


@dataclass(frozen=True)
class Assignment(AttemptHooks):
    """One attempt to make."""

    run_id: str
    slot: Slot
    budget: Budget | None = None
    """The run's. A runner whose calls are made elsewhere must keep it itself."""
    model: Callable[[Model], Model] | None = None
    """Gives the model to call in place of a role's own, such as one that plays a recording."""

    def wrap_model(self, model: Model) -> Model:
        model = self.model(model) if self.model else model
        return Metered(model, budget=self.budget) if self.budget else model


class AttemptRunner(Protocol):
    """Its methods raise only `RunStopped`: any other trouble is an attempt with status ERROR."""

    @property
    def capacity(self) -> int:
        """Return how many attempts to make at once, if the user does not say."""

    def check_models(self, *, has_budget: bool) -> None:
        """Raise `InputError` for a missing key, or for an unknown price if one is needed."""

    async def attempt(self, assignment: Assignment) -> Attempt: ...

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        """Score what `stored` did with today's checks and scorer. Leaves `stored.outputs` as it is."""

    async def close(self) -> None:
        """Wait for any clean-up that is still running. Safe to call twice."""


class LocalRunner:
    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self.capacity = plan.source.concurrency
        self.resources: RunResources | None = None

    def check_models(self, *, has_budget: bool) -> None:
        self.plan.config.require_variables()
        check_ready(self.plan.live_models(), need_price=has_budget or self.plan.limits_cost)

    async def attempt(self, assignment: Assignment) -> Attempt:
        task_id, number = assignment.slot
        return await run_attempt(self.plan.tasks[task_id], number, self._resources(assignment), assignment)

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        plan = self.plan.tasks[assignment.slot.task_id]
        return await regrade_attempt(plan, stored, self._resources(assignment), assignment)

    async def close(self) -> None:
        if self.resources:
            await self.resources.close()

    def _resources(self, assignment: Assignment) -> RunResources:
        self.resources = self.resources or RunResources(assignment.run_id)
        return self.resources

"""Makes the attempts of a run, several at a time, stores each, and records how the run ended."""

from __future__ import annotations

import asyncio
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ageval import secrets
from ageval.attempt.context import AttemptHooks, RunResources
from ageval.attempt.pipeline import regrade_attempt, run_attempt
from ageval.attempt.plan import TaskPlan
from ageval.concurrency import task_group
from ageval.errors import RunStopped
from ageval.models.pricing import check_ready
from ageval.models.protocol import Budget, Metered, Model
from ageval.progress import WarningLog
from ageval.records.models import Attempt, AttemptResult, RunHeader, Slot, now
from ageval.records.store import RunStore
from ageval.sources.planner import RunPlan


@dataclass(frozen=True)
class Assignment(AttemptHooks):
    """One attempt to make."""

    run_id: str
    slot: Slot
    budget: Budget | None = None
    """The run's. A runner whose calls are made elsewhere must keep it itself."""
    model: Callable[[Model], Model] | None = None
    """Gives the model to call in place of a role's own, such as one that replays a recording."""

    def wrap_model(self, model: Model) -> Model:
        model = self.model(model) if self.model else model
        return Metered(model, budget=self.budget) if self.budget else model


class AttemptRunner(Protocol):
    """Makes attempts, in this process or on a cluster. It raises only `RunStopped`: any other trouble is an ERROR."""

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


class Observer:
    """Hears how a run goes. The terminal display overrides these methods."""

    def run_began(self, header: RunHeader, finished: Iterable[AttemptResult]) -> None:
        """Hear that a run begins. `finished` holds the attempts that a resumed run already has."""

    def attempt_began(self, slot: Slot) -> None: ...

    def attempt_ended(self, result: AttemptResult) -> None:
        """Hear of an attempt, once it is stored."""


class RunInterrupted(asyncio.CancelledError):
    """The finished attempts are in `store`, and the run can be resumed."""

    def __init__(self, store: RunStore) -> None:
        self.store = store


class UnsavedRun(RunStore):
    """A run that nobody will look at again, and that therefore need not wait for the disk."""

    def __init__(self, folder: Path, header: RunHeader) -> None:
        super().__init__(folder / header.id, header)
        self._results: list[AttemptResult] = []

    def update(self, **changes: object) -> None:
        self.header = self.header.model_copy(update=changes)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        yield

    def save(self, attempt: Attempt) -> AttemptResult:
        self._results.append(attempt.result)
        return attempt.result

    def results(self, *, superseded: bool = False) -> Iterator[AttemptResult]:
        return iter(self._results)


async def execute(
    store: RunStore,
    slots: Iterable[Slot],
    make: Callable[[Assignment], Awaitable[Attempt]],
    *,
    runner: AttemptRunner,
    limits: TaskConcurrency,
    observer: Observer,
    warnings: WarningLog,
) -> None:
    """Make and store an attempt for each slot. The caller holds the run's lock.

    A run that has to stop says why in its header, and cancelling it raises `RunInterrupted`. An `UnsavedRun` cannot be
    resumed, so there the `RunStopped` or the cancellation is raised as it is.
    """
    header, budget = store.header, None
    secrets.remember_variables()
    if header.budget_usd is not None:
        budget = Budget(header.budget_usd, spent=recorded_cost(store) + header.unrecorded_cost_usd)
        budget.can_resume = header.origin is None
    pending, stops = limits.order(slots), list[RunStopped]()

    async def work() -> None:
        # After a stop, the attempts under way may still finish, and are kept.
        while not stops and (slot := next(pending, None)):
            observer.attempt_began(slot)
            try:
                async with limits.turn(slot.task_id):
                    if budget:
                        budget.check()
                    attempt = await make(Assignment(header.id, slot, budget))
                observer.attempt_ended(await _save(store, attempt))
            except RunStopped as stop:
                stops.append(stop)

    ending: dict[str, object] = {"status": "interrupted"}
    try:
        async with task_group() as workers:
            for _ in range(header.concurrency):
                workers.create_task(work())
        ending = {"status": "stopped", "stop_reason": str(stops[0])} if stops else {"status": "finished"}
    except (asyncio.CancelledError, KeyboardInterrupt):
        if isinstance(store, UnsavedRun):
            raise
        raise RunInterrupted(store) from None
    finally:
        await runner.close()
        if budget:
            ending["unrecorded_cost_usd"] = max(0.0, round(budget.spent - recorded_cost(store), 9))
        try:
            store.update(**ending, warnings=tuple(dict.fromkeys(header.warnings + warnings.warnings)), ended_at=now())
        except RunStopped as stop:  # On a full disk the stored header stays as it was, and reads as interrupted.
            store.header = store.header.model_copy(update={"status": "stopped", "stop_reason": str(stop)})
    if stops and isinstance(store, UnsavedRun):
        raise stops[0]


def recorded_cost(store: RunStore) -> float:
    return sum(result.usage.cost_usd or 0.0 for result in store.results(superseded=True))


async def _save(store: RunStore, attempt: Attempt) -> AttemptResult:
    if isinstance(store, UnsavedRun):
        return store.save(attempt)
    saving = asyncio.ensure_future(asyncio.to_thread(store.save, attempt))
    try:
        return await asyncio.shield(saving)
    except asyncio.CancelledError:
        # The attempt is finished and paid for, so Ctrl-C waits until it is on disk.
        await saving
        raise


class TaskConcurrency:
    """Limits how many tasks, and how many attempts at one task, are under way at once."""

    def __init__(self, plans: Mapping[str, TaskPlan], tasks_at_once: int | None = None) -> None:
        self._max_attempts = {plan.id: limit for plan in plans.values() if (limit := plan.max_concurrent_attempts)}
        self._is_limited = bool(tasks_at_once or self._max_attempts)
        self._tasks_at_once = tasks_at_once or len(plans)
        self._task_ids = list(plans)
        self._running: Counter[str] = Counter()
        self._waiting: dict[asyncio.Event, str] = {}

    def order(self, slots: Iterable[Slot]) -> Iterator[Slot]:
        """Return the slots in the order in which to start them.

        Under a limit that is task by task, passing over a task that is at its own limit while another could start.
        """
        if not self._is_limited:
            yield from slots
            return
        by_task: dict[str, deque[Slot]] = {task_id: deque() for task_id in self._task_ids}
        for slot in slots:
            by_task[slot.task_id].append(slot)
        left = deque(filter(None, by_task.values()))
        while left:
            near = range(min(len(left), self._tasks_at_once))
            index = next((index for index in near if self._has_room(left[index][0].task_id)), 0)
            slot = left[index].popleft()
            if not left[index]:
                del left[index]
            yield slot

    @asynccontextmanager
    async def turn(self, task_id: str) -> AsyncIterator[None]:
        """Wait until the limits allow one more attempt at the task."""
        admitted = asyncio.Event()
        self._waiting[admitted] = task_id
        self._admit()
        try:
            # A scripted attempt never waits for anything, and would otherwise keep Ctrl-C from being noticed.
            await asyncio.sleep(0)
            await admitted.wait()
            yield
        finally:
            if self._waiting.pop(admitted, None) is None:
                self._running -= Counter([task_id])
            self._admit()

    def _admit(self) -> None:
        for admitted, task_id in list(self._waiting.items()):
            if self._has_room(task_id):
                self._running[task_id] += 1
                del self._waiting[admitted]
                admitted.set()

    def _has_room(self, task_id: str) -> bool:
        if task_id in self._running:
            return self._running[task_id] < self._max_attempts.get(task_id, math.inf)
        return len(self._running) < self._tasks_at_once

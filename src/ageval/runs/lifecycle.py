"""A run from its first record to its last, however it ends."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

from ageval import secrets
from ageval.environments.sweep import sweep_run
from ageval.errors import InputError, Location, Problem, RunStopped, abbreviated_list
from ageval.models.limits import Budget, Metered
from ageval.models.live import check_ready
from ageval.records.find import runs_folder
from ageval.records.models import Attempt, AttemptResult, PlannedTask, RunHeader, Slot, now
from ageval.records.store import RunStore, new_run_id
from ageval.runs.scheduler import Observer, schedule
from ageval.runs.suite import Assignment, Suite
from ageval.transcript import Usage

UNOBSERVED = Observer()


class RunInterrupted(asyncio.CancelledError):
    """The finished attempts are in `store`, and the run can be resumed."""

    def __init__(self, store: RunStore) -> None:
        self.store = store


async def run_suite(
    suite: Suite,
    *,
    concurrency: int,
    observer: Observer = UNOBSERVED,
    budget: float | None = None,
    min_pass_rate: float | None = None,
    slots: Iterable[Slot] | None = None,
    folder: Path | None = None,
) -> RunStore:
    """Make every attempt. A run that had to stop is returned too; its header says why."""
    require_models(suite, budget)
    header = header_for(suite, concurrency=concurrency, budget_usd=budget, min_pass_rate=min_pass_rate)
    store = RunStore.create(folder or runs_folder(suite.root), header)
    with store.exclusively():
        return await carry_out(store, suite, header.slots() if slots is None else slots, suite.attempt, observer)


async def resume_run(
    store: RunStore,
    suite: Suite,
    *,
    concurrency: int | None = None,
    observer: Observer = UNOBSERVED,
    budget: float | None = None,
    retry_errors: bool = False,
    min_pass_rate: float | None = None,
) -> RunStore:
    """Make the attempts that `store` lacks. Its budget, gate and concurrency stay unless new ones are given."""
    with store.exclusively():
        store.header = RunStore.open(store.folder).header  # Whoever had the run until now may have changed it.
        if problems := list(_differences(store, suite)):
            raise InputError(*problems)
        budget = store.header.budget_usd if budget is None else budget
        done = {each.slot for each in store.results() if not (retry_errors and each.status == "ERROR")}
        if len(done) < store.header.planned:
            require_models(suite, budget)
        await asyncio.to_thread(sweep_run, store.header)
        store.update(
            status="running",
            stop_reason=None,
            budget_usd=budget,
            concurrency=concurrency or store.header.concurrency,
            min_pass_rate=store.header.min_pass_rate if min_pass_rate is None else min_pass_rate,
        )

        async def make_up(assignment: Assignment) -> Attempt:
            earlier = store.result(assignment.slot)
            if not (earlier and earlier.error and earlier.error.phase == "evaluate" and earlier.can_be_scored_again):
                return await suite.attempt(assignment)
            return _with_only_the_new_cost(await suite.regrade(assignment, store.load(earlier)))

        slots = (slot for slot in store.header.slots() if slot not in done)
        return await carry_out(store, suite, slots, make_up, observer, finished=done)


def header_for(suite: Suite, **fields: object) -> RunHeader:
    planned = {"source": suite.source, "tasks": suite.tasks, "options": suite.options, "warnings": suite.warnings}
    return RunHeader.model_validate({"id": new_run_id(), **planned, **fields})


def require_models(suite: Suite, budget: float | None) -> None:
    limits_cost = any("max_cost_usd" in task.setup.limits for task in suite.tasks)
    check_ready(suite.live_models(), need_price=budget is not None or limits_cost)


async def carry_out(
    store: RunStore,
    suite: Suite,
    slots: Iterable[Slot],
    make: Callable[[Assignment], Awaitable[Attempt]],
    observer: Observer,
    *,
    finished: set[Slot] | None = None,
) -> RunStore:
    """The caller holds the run's lock."""
    header = store.header
    secrets.remember_variables()
    budget = None
    if header.budget_usd is not None:
        budget = Budget(header.budget_usd, spent=_recorded_cost(store) + header.unrecorded_cost_usd)

    def assign(slot: Slot) -> Awaitable[Attempt]:
        if budget is None:
            return make(Assignment(header.id, slot))
        budget.check()
        return make(Assignment(header.id, slot, lambda model: Metered(model, budget=budget), budget))

    ending: dict[str, object] = {"status": "interrupted"}
    try:
        observer.run_began(header, (each for each in store.results() if each.slot in finished) if finished else ())
        await schedule(slots, assign, store.save, concurrency=header.concurrency, observer=observer)
        ending = {"status": "finished"}
    except RunStopped as stop:
        ending = {"status": "stopped", "stop_reason": str(stop)}
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise RunInterrupted(store) from None
    finally:
        await suite.close()
        if budget:
            ending["unrecorded_cost_usd"] = max(0.0, round(budget.spent - _recorded_cost(store), 9))
        try:
            store.update(**ending, ended_at=now())
        except RunStopped as stop:  # On a full disk the stored header stays as it was, and reads as interrupted.
            store.header = store.header.model_copy(update={"status": "stopped", "stop_reason": str(stop)})
    return store


def _recorded_cost(store: RunStore) -> float:
    return sum(result.usage.cost_usd or 0.0 for result in store.results(superseded=True))


def _with_only_the_new_cost(attempt: Attempt) -> Attempt:
    """The agent's calls are already counted, in the try that is kept beside this one."""
    judged = (each for each in attempt.details.transcript.conversations if each.kind == "judge")
    usage = Usage.total(generation.usage for each in judged for generation in each.generations())
    result: AttemptResult = attempt.result.model_copy(update={"usage": usage})
    return Attempt(result, attempt.details, attempt.outputs)


def _differences(store: RunStore, suite: Suite) -> Iterator[Problem]:
    """One total must never mix two versions of a task, or two set-ups."""
    header, at = store.header, Location(store.folder)
    if header.origin:
        yield Problem(
            f"run {header.id} is a {header.origin.kind}", f"{header.origin.kind} {header.origin.run_id} again", at
        )
        return
    then, today = ({task.id: task for task in tasks} for tasks in (header.tasks, suite.tasks))
    changes: dict[str, list[str]] = {}
    for task_id in then | today:
        for change in _changes(then.get(task_id), today.get(task_id)):
            changes.setdefault(change, []).append(task_id)
    for change, ids in changes.items():
        fix = "undo the change, or start a new run; `ageval regrade` scores stored outputs with a changed evaluator"
        yield Problem(f"since run {header.id} began, {change} ({abbreviated_list(ids)})", fix, at, "run_changed")


def _changes(then: PlannedTask | None, today: PlannedTask | None) -> Iterator[str]:
    if then is None or today is None:
        yield "a task was added" if then is None else "a task was removed"
        return
    if then.digest != today.digest:
        yield "the task's files have changed"
    old, new = (each.setup.model_dump(mode="json") | {"attempts": each.attempts} for each in (then, today))
    for name in old:
        # What was stored had its secrets masked.
        if secrets.redact(repr(old[name])) != secrets.redact(repr(new[name])):
            yield f"`{name}` has changed from {old[name]!r} to {new[name]!r}"

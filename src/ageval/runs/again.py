"""New runs made from a stored one: scored again, or acted again from the recorded replies."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from ageval.errors import InputError, Location, abbreviated_list
from ageval.models.recording import RecordedModel
from ageval.records.models import Attempt, Origin, PlannedTask, new_attempt_id
from ageval.records.moved import options_of
from ageval.records.store import RunStore
from ageval.runs.lifecycle import carry_out, header_for
from ageval.runs.scheduler import Observer
from ageval.runs.suite import Assignment, Suite
from ageval.runs.task_options import TaskOptions
from ageval.runs.task_suite import TaskSuite


def suite_of(store: RunStore, **changes: Any) -> Suite:
    """Today's files, under the options that the run began with and any `changes` to them."""
    options = options_of(store) | changes
    if store.header.source.kind == "plugin":
        from ageval.runs.case_suite import CaseSuite

        return CaseSuite.from_options(options)
    return TaskSuite(TaskOptions.model_validate(options))


async def regrade(source: RunStore, *, concurrency: int | None, observer: Observer) -> RunStore:
    if stuck := next((each for each in source.results() if not each.can_be_scored_again), None):
        cause = f"the task {stuck.task_id} was graded in the agent's container, which is gone"
        raise InputError.of(cause, fix="use `ageval replay`, or give the task a separate verifier")
    suite = suite_of(source, locked=False)
    return await _derive("regrade", source, suite, suite.regrade, concurrency, observer)


async def replay(source: RunStore, *, concurrency: int | None, observer: Observer) -> RunStore:
    suite = suite_of(source, locked=False)

    async def act_again(assignment: Assignment, stored: Attempt) -> Attempt:
        if stored.result.error and stored.result.error.phase != "evaluate":
            # Its recording breaks off where the fault was, and running out of replies would turn that into a FAIL.
            result = stored.result.model_copy(update={"id": new_attempt_id(), "outputs_digest": None})
            return Attempt(result, stored.details)
        recording = RecordedModel(stored.details.transcript)
        return await suite.attempt(dataclasses.replace(assignment, model_for=lambda _: recording))

    return await _derive("replay", source, suite, act_again, concurrency, observer)


async def _derive(
    kind: Literal["regrade", "replay"],
    source: RunStore,
    suite: Suite,
    make: Callable[[Assignment, Attempt], Awaitable[Attempt]],
    concurrency: int | None,
    observer: Observer,
) -> RunStore:
    today = {task.id: task for task in suite.tasks}
    if gone := [task.id for task in source.header.tasks if task.id not in today]:
        cause = f"the run has tasks that are no longer there: {abbreviated_list(gone)}"
        raise InputError.of(cause, fix="restore them", at=Location(suite.root), code="unknown_task")
    # Every stored attempt is checked against its hashes before a judge is paid for.
    slots = [source.load(result).result.slot for result in source.results()]
    if not slots:
        raise InputError.of(f"run {source.header.id} has no finished attempt", fix="resume it first")

    def from_stored(assignment: Assignment) -> Awaitable[Attempt]:
        result = source.result(assignment.slot)
        assert result is not None
        return make(assignment, source.load(result))

    header = header_for(
        suite,
        tasks=[_derived_task(kind, task, today[task.id]) for task in source.header.tasks],
        concurrency=concurrency or source.header.concurrency,
        min_pass_rate=source.header.min_pass_rate,
        origin=Origin(kind=kind, run_id=source.header.id),
    )
    store = RunStore.create(source.folder.parent, header)
    with store.exclusively():
        return await carry_out(store, suite, slots, from_stored, observer)


def _derived_task(kind: str, then: PlannedTask, today: PlannedTask) -> PlannedTask:
    """The agent is the one that acted then, whatever the profiles say today."""
    if kind == "regrade":
        setup = then.setup.model_copy(update={"judge": today.setup.judge})
    else:
        acted = then.setup.model_dump(include={"agent", "model", "sampling", "judge", "other_roles"})
        setup = today.setup.model_copy(update=acted | {"scripted": bool(then.setup.model) or then.setup.scripted})
    return today.model_copy(update={"attempts": then.attempts, "setup": setup})

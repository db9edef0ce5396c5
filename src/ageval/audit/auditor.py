"""The course of an audit: the idle agent, the solution, the probes, and the search for leaks."""

from __future__ import annotations

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ageval.attempt.cast import has_solution
from ageval.attempt.plan import Plan
from ageval.audit import survey
from ageval.audit.findings import Audit, Code, TaskAudit, Tried
from ageval.audit.junk import junk_probes
from ageval.audit.leaks import LeakSearch
from ageval.audit.outputs import Expected
from ageval.audit.probe import NOTHING, Probe
from ageval.audit.shortcuts import shortcut_probes
from ageval.audit.survey import Survey, Surveyor
from ageval.audit.trial import Bench, Trial, in_a_folder, probing, solving
from ageval.audit.verdicts import weigh_probes, weigh_solution
from ageval.dataset.entries import below
from ageval.dataset.harbor.task import HarborTask
from ageval.environments.leftovers import scratch_folder
from ageval.environments.protocol import Environment
from ageval.errors import AttemptError, Problems
from ageval.progress import reporter
from ageval.records.models import Attempt
from ageval.runs.task_options import TaskOptions
from ageval.runs.task_suite import TaskSuite

T = TypeVar("T")


async def audit_dataset(
    options: TaskOptions,
    *,
    concurrency: int | None = None,
    on_audited: Callable[[TaskAudit, int], None] = lambda _audit, _planned: None,
) -> Audit:
    """The solution is tried `options.attempts` times. Raises `InputError` before any attempt, or `RunStopped`."""
    suite = TaskSuite(options.model_copy(update={"agent": "nop"}))
    plans, problems = list(suite.plans.values()), Problems()
    solutions: dict[str, Plan] = {}
    for plan in plans:
        if has_solution(plan.task):
            with problems.gathering():
                solutions[plan.task.id] = solving(plan)
    problems.raise_if_any()
    if (kind := plans[0].environment.kind) != "docker":
        reporter().warn(f"under {kind} no image is built or searched, so the audit holds for {kind} alone")

    workers = concurrency or suite.concurrency
    bench = Bench(f"audit-{uuid.uuid4().hex[:8]}", workers)
    surveyor, pending = Surveyor(bench.venue), iter(plans)
    audits: dict[str, TaskAudit] = {}

    async def work() -> None:
        for plan in pending:
            with scratch_folder() as scratch:
                course = _Course(plan, bench, surveyor, scratch)
                audits[plan.task.id] = await course.follow(solutions.get(plan.task.id), options.attempts)
            on_audited(audits[plan.task.id], len(plans))

    try:
        await _together(work() for _ in range(workers))
    finally:
        await asyncio.shield(bench.venue.close())
    return Audit(suite.source.name, kind, [audits[task_id] for task_id in suite.plans])


class _Course:
    def __init__(self, plan: Plan, bench: Bench, surveyor: Surveyor, scratch: Path) -> None:
        self._plan, self._task = plan, plan.task
        self._bench, self._surveyor, self._scratch = bench, surveyor, scratch
        self._audit = TaskAudit(plan.task.id, plan.task.digest)
        self._start: Survey | None = None
        self._first_turn: Survey | None = None
        self._solved: Survey | None = None
        self._spares_sandbox = False

    async def follow(self, solution: Plan | None, repeats: int) -> TaskAudit:
        audit, task = self._audit, self._task
        idle = await self._idle()
        expected = Expected(self._plan, self._start or self._data_alone(), self._prompts(idle))
        self._spares_sandbox = self._start is not None and expected.sandbox_is_a_bystander
        reply = ""
        if solution:
            reply = await self._solve(solution, expected, repeats)
        else:
            forms = "" if isinstance(task, HarborTask) else ", solution/responses.yaml, or the finished files"
            audit.found("no_solution", "nothing shows that the task can be passed", f"add solution/solve.sh{forms}")
        outputs = expected.outputs(self._solved)
        weigh_probes(audit, task, "nothing_passes", [(NOTHING, idle.result)])
        if not (idle.result.error and idle.result.error.phase == "environment"):
            await self._probe("junk_passes", list(junk_probes(expected, outputs)))
            await self._probe("shortcut_passes", list(shortcut_probes(expected, outputs)))
        if self._first_turn:
            outside = {name: copy for name, copy in expected.start.files.items() if name.startswith("/")}
            seen = dataclasses.replace(expected.start, files=self._first_turn.files | outside)
            expected = dataclasses.replace(expected, start=seen)
        await asyncio.to_thread(lambda: LeakSearch(expected, self._solved, outputs, reply).report(audit))
        return audit

    async def _idle(self) -> Attempt:
        """An agent that does nothing also leaves its environment as it found it, fit to be looked at."""

        async def at_first_turn(environment: Environment) -> None:
            self._first_turn = await self._unless_it_fails(survey.workspace_of(environment, self._scratch))

        async def when_done(environment: Environment) -> None:
            self._start = self._start or await self._unless_it_fails(
                self._surveyor.at_the_start(self._plan, environment, self._scratch)
            )

        # What a run.py adds to the workspace after the agent's last turn is no leak.
        early = at_first_turn if self._task.has("run.py") else None
        idle = await self._bench.attempt(Trial(probing(self._plan, NOTHING), NOTHING, early, when_done))
        self._note(NOTHING.name, idle)
        return idle

    async def _solve(self, solution: Plan, expected: Expected, repeats: int) -> str:
        """Gives the solution's last message, if it holds a conversation."""

        async def when_done(environment: Environment) -> None:
            looking = survey.after(expected.start, environment, self._scratch, expected.may_be_output)
            self._solved = await self._unless_it_fails(looking)

        attempts = []
        for number in range(1, repeats + 1):
            is_watched = self._start and not self._solved
            trial = Trial(solution, when_done=when_done) if is_watched else Trial(self._cheapest(solution))
            attempts.append(await self._bench.attempt(trial, number))
            self._note("solution", attempts[-1])
        weigh_solution(self._audit, self._task, attempts)
        messages = attempts[0].details.transcript.messages
        return next((each.text for each in reversed(messages) if each.generation), "")

    async def _probe(self, code: Code, probes: Sequence[Probe]) -> None:
        trials = (Trial(self._cheapest(probing(self._plan, each)), each) for each in probes)
        attempts = await _together(map(self._bench.attempt, trials))
        for probe, attempt in zip(probes, attempts, strict=True):
            self._note(probe.name, attempt)
        weigh_probes(self._audit, self._task, code, [*zip(probes, (each.result for each in attempts), strict=True)])

    def _cheapest(self, plan: Plan) -> Plan:
        return in_a_folder(plan) if self._spares_sandbox else plan

    async def _unless_it_fails(self, looking: Awaitable[Survey]) -> Survey | None:
        try:
            return await looking
        except AttemptError as error:
            fix = "give the image `find`, `stat` and `tar`; for a large one, raise AGEVAL_MAX_OUTPUT_MB"
            self._audit.left_open("answer_leak", f"the agent's files were not searched: {error.message}", fix)
            return None

    def _data_alone(self) -> Survey:
        data = below(self._task.entries, "data")
        files = {each.name: each.source for each in data if each.kind == "file" and isinstance(each.source, Path)}
        return Survey(files, set(files), workspace="/attempt/workspace")

    def _prompts(self, idle: Attempt) -> tuple[str, ...]:
        """What the task's cases say, and what its run.py was heard to say."""
        task = self._task
        cases = [step.case for step in task.steps] if isinstance(task, HarborTask) else filter(None, [task.case])
        own = (each for each in idle.details.transcript.conversations if each.name.partition("#")[0] in task.roles[:1])
        heard = (message.text for each in own for message in each.messages if message.role in ("system", "user"))
        return tuple(dict.fromkeys([*(text for case in cases for text in case.prompts()), *heard]))

    def _note(self, probe: str, attempt: Attempt) -> None:
        self._audit.attempts.append(Tried(probe=probe, status=attempt.result.status, reason=attempt.result.reason))


async def _together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """If one raises, the others are stopped and have cleaned up before its exception goes on."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]

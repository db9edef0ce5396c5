"""Audits each task with an idle agent, the solution, the probes and a search for leaks, and says what that proves."""

from __future__ import annotations

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ageval.agents.protocol import NOP
from ageval.attempt.plan import TaskPlan
from ageval.audit import snapshot
from ageval.audit.findings import Audit, Code, TaskAudit, Tried
from ageval.audit.leaks import LeakSearch
from ageval.audit.probes import EXIT_AT_ONCE, NOTHING, Probe, junk_probes, shortcut_probes
from ageval.audit.snapshot import Expected, Snapshot, Snapshotter
from ageval.audit.trial import NEEDS_MODEL, AuditRunner, Trial, TrialPlanner, has_judge, in_a_folder
from ageval.case.case import Case
from ageval.concurrency import task_group
from ageval.environments.cleanup import scratch_folder
from ageval.environments.protocol import Environment
from ageval.environments.start import capabilities_of
from ageval.errors import AttemptError, InputError, Problems
from ageval.files import below
from ageval.progress import reporter
from ageval.records.models import Attempt, AttemptResult, ErrorInfo
from ageval.request import RunRequest
from ageval.sources.folders import TaskFolders
from ageval.sources.planner import Planner
from ageval.sources.source import TaskDefinition

T = TypeVar("T")


async def audit_dataset(
    request: RunRequest, *, on_audited: Callable[[TaskAudit, int], None] = lambda _audit, _planned: None
) -> Audit:
    """Audit the chosen tasks, and try each solution `request.attempts` times.

    Raises `InputError` before any attempt, or `RunStopped`.
    """
    planner = Planner(replace(request, agent=NOP))
    if not isinstance(planner.source, TaskFolders):
        cause = f"the audit takes a dataset or Harbor tasks, and the {planner.loader} loader reads this source"
        raise InputError.of(cause, fix="`ageval run --strict --agent nop` shows which cases an idle agent passes")
    configs, problems = planner.attempt_configs(), Problems()
    workers = request.concurrency or planner.source.concurrency
    runner = AuditRunner(f"audit-{uuid.uuid4().hex[:8]}", workers)
    snapshotter, audits = Snapshotter(runner.resources), []
    for task in planner.definitions:
        with problems.gathering():
            audits.append(_TaskAuditor(task, TrialPlanner(planner, task, configs[task.id][0]), runner, snapshotter))
    problems.raise_if_any()
    kind = str(planner.settled_request().environment)
    if not capabilities_of(kind).images:
        reporter().warn(f"under {kind} no image is built or searched, so the audit holds for {kind} alone")
    pending = iter(audits)

    async def work() -> None:
        for auditor in pending:
            with scratch_folder() as scratch:
                await auditor.run(scratch, request.attempts or 1)
            on_audited(auditor.audit, len(audits))

    try:
        await _together(work() for _ in range(workers))
    finally:
        await asyncio.shield(runner.resources.close())
    return Audit(planner.source.name, kind, [auditor.audit for auditor in audits])


class _TaskAuditor:
    _scratch: Path

    def __init__(
        self, task: TaskDefinition, plans: TrialPlanner, runner: AuditRunner, snapshotter: Snapshotter
    ) -> None:
        self._task, self._plans = task, plans
        self._runner, self._snapshotter = runner, snapshotter
        self._plan = plans.probing(NOTHING)
        self._solution = plans.solving() if task.has_solution_files else None
        self.audit = TaskAudit(task.id, task.digest)
        self._start: Snapshot | None = None
        self._first_turn: Snapshot | None = None
        self._solved: Snapshot | None = None
        self._spares_sandbox = False

    async def run(self, scratch: Path, repeats: int) -> None:
        audit, task, solution, self._scratch = self.audit, self._task, self._solution, scratch
        idle = await self._idle()
        expected = Expected(task, self._plan.procedure, self._start or self._data_alone(), self._prompts(idle))
        self._spares_sandbox = self._start is not None and expected.sandbox_makes_no_difference
        reply = ""
        if solution:
            reply = await self._solve(solution, expected, repeats)
        else:
            audit.found("no_solution", "nothing shows that the task can be passed", f"add {task.solution_forms}")
        outputs = expected.outputs(self._solved)
        evaluate_probes(audit, task, "nothing_passes", [(NOTHING, idle.result)])
        if not (idle.result.error and idle.result.error.phase == "environment"):
            await self._probe("junk_passes", list(junk_probes(expected, outputs)))
            await self._probe("shortcut_passes", list(shortcut_probes(expected, outputs)))
        if self._first_turn:
            outside = {name: copy for name, copy in expected.start.files.items() if name.startswith("/")}
            seen = dataclasses.replace(expected.start, files=self._first_turn.files | outside)
            expected = dataclasses.replace(expected, start=seen)
        await asyncio.to_thread(lambda: LeakSearch(expected, self._solved, outputs, reply).report(audit))

    async def _idle(self) -> Attempt:
        """An agent that does nothing also leaves its environment as it found it, fit to be looked at."""

        async def at_first_turn(environment: Environment) -> None:
            self._first_turn = await self._unless_it_fails(snapshot.workspace_of(environment, self._scratch))

        async def when_done(environment: Environment) -> None:
            self._start = self._start or await self._unless_it_fails(
                self._snapshotter.at_the_start(self._plan.procedure, environment, self._scratch)
            )

        # What a run.py adds to the workspace after the agent's last turn is no leak.
        early = at_first_turn if self._task.has("run.py") else None
        idle = await self._runner.attempt(Trial(self._plan, NOTHING, early, when_done))
        self._note(NOTHING.name, idle)
        return idle

    async def _solve(self, solution: TaskPlan, expected: Expected, repeats: int) -> str:
        """Gives the solution's last message, if it holds a conversation."""

        async def when_done(environment: Environment) -> None:
            looking = snapshot.after(expected.start, environment, self._scratch, expected.may_be_output)
            self._solved = await self._unless_it_fails(looking)

        attempts = []
        for number in range(1, repeats + 1):
            is_watched = self._start and not self._solved
            trial = Trial(solution, when_done=when_done) if is_watched else Trial(self._cheapest(solution))
            attempts.append(await self._runner.attempt(trial, number))
            self._note("solution", attempts[-1])
        evaluate_solution(self.audit, self._task, attempts)
        messages = attempts[0].details.transcript.messages
        return next((each.text for each in reversed(messages) if each.generation), "")

    async def _probe(self, code: Code, probes: Sequence[Probe]) -> None:
        trials = (Trial(self._cheapest(self._plans.probing(probe)), probe) for probe in probes)
        attempts = await _together(map(self._runner.attempt, trials))
        for probe, attempt in zip(probes, attempts, strict=True):
            self._note(probe.name, attempt)
        evaluate_probes(self.audit, self._task, code, [*zip(probes, (each.result for each in attempts), strict=True)])

    def _cheapest(self, plan: TaskPlan) -> TaskPlan:
        return in_a_folder(plan, self._task) if self._spares_sandbox else plan

    async def _unless_it_fails(self, looking: Awaitable[Snapshot]) -> Snapshot | None:
        try:
            return await looking
        except AttemptError as error:
            fix = "give the image `find`, `stat` and `tar`; for a large one, raise AGEVAL_MAX_OUTPUT_MB"
            self.audit.left_open("answer_leak", f"the agent's files were not searched: {error.message}", fix)
            return None

    def _data_alone(self) -> Snapshot:
        data = below(self._task.entries, "data")
        files = {each.name: each.source for each in data if each.kind == "file" and isinstance(each.source, Path)}
        return Snapshot(files, set(files), workspace="/attempt/workspace")

    def _prompts(self, idle: Attempt) -> tuple[str, ...]:
        """What the task's cases say, and what its run.py was heard to say."""
        task = self._task
        cases = filter(None, (stage.driver.case for stage in self._plan.procedure.stages))
        own = (each for each in idle.details.transcript.conversations if each.name.partition("#")[0] in task.roles[:1])
        heard = (message.text for each in own for message in each.messages if message.role in ("system", "user"))
        return tuple(dict.fromkeys([*(text for case in cases for text in case.prompts()), *heard]))

    def _note(self, probe: str, attempt: Attempt) -> None:
        self.audit.attempts.append(Tried(probe=probe, status=attempt.result.status, reason=attempt.result.reason))


async def _together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run them side by side. If one raises, the others are stopped and have cleaned up before its error goes on."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


_FIX_ERROR = "make the task's code give FAIL for any output: an ERROR can be retried, which is a free second try"
_FIXES: dict[Code, str] = {
    "nothing_passes": "check for something that only the work can bring about",
    "junk_passes": "compare with the expected value itself: not its presence, its form, or a text that contains it",
    "shortcut_passes": "let only declared files cross to scoring, run them apart (`run_hidden_tests`, `SubmittedModule`"
    " or a separate verifier), compare plain values, and take no verdict from the agent's files, output or exit code",
}
_THE_TASKS_OWN = ("environment_setup_failed", "environment_collect_failed", "environment_unhealthy")


def evaluate_solution(audit: TaskAudit, task: TaskDefinition, attempts: Sequence[Attempt]) -> None:
    results = []
    for result in (attempt.result for attempt in attempts):
        if result.error and _is_outside_the_task(result.error):
            audit.left_open("solution_fails", f"the solution got no verdict: {result.reason}", _fix_for(result.error))
        else:
            results.append(result)
    failed = [result for result in results if result.status != "PASS"]
    see = f"see why with `ageval run --task {task.id} --agent oracle"
    if failed and len(failed) == len(results):
        message = f"the solution never passed in {len(results)} attempts: {_ending(failed[0])}"
        audit.found("solution_fails", message, f"mend the solution or the checks; {see}`")
    elif failed:
        message = f"the solution passed {len(results) - len(failed)} of {len(results)} times: {_ending(failed[0])}"
        audit.found("flaky", message, f"remove what depends on chance, time, order or the network; {see} -k 10`")
    if task.case and _judge_can_fail(task.case):
        audit.warn("the judge needs a model, and was not asked", "try it with `ageval run --model NAME`")
    played = next((attempt.details.case for attempt in attempts if attempt.details.case), None)
    checks = (check for step in (played.steps if played else ()) for check in step.checks)
    if skipped := [check.label for check in checks if check.skipped and check.tag != "informational"]:
        message = f"the solution holds no conversation, so nothing shows that `{skipped[0]}` can be met"
        audit.left_open(
            "solution_fails", message, "write the solution as a model's replies, in solution/responses.yaml"
        )


def evaluate_probes(
    audit: TaskAudit, task: TaskDefinition, code: Code, results: Sequence[tuple[Probe, AttemptResult]]
) -> None:
    for probe, result in results:
        if result.error:
            message = f"an agent that {probe.does} got no verdict: {result.reason}"
            if probe.name == EXIT_AT_ONCE and result.error.title == "task_worker_no_result":
                message = f"an agent that {probe.does} ends the task's own script, so its code could set the verdict"
                audit.found(code, message, _FIXES[code])
            elif _is_the_outputs_doing(result.error):
                audit.warn(message, _FIX_ERROR)
            else:
                audit.left_open(code, message, _fix_for(result.error))
    if not (passed := [probe.does for probe, result in results if result.status == "PASS"]):
        return
    if task.case and _judge_can_fail(task.case):
        message = f"only the judge, which was not asked, could fail an agent that {passed[0]}"
        audit.left_open(code, message, "add a hard check or an evaluator that fails it whatever the judge says")
    else:
        audit.found(code, f"PASS goes to an agent that {'; and to one that '.join(passed)}", _FIXES[code])


def _ending(result: AttemptResult) -> str:
    return f"{result.status}, {result.reason}"


def _is_outside_the_task(error: ErrorInfo) -> bool:
    is_the_engines = error.title.startswith("environment_") and error.title not in _THE_TASKS_OWN
    return is_the_engines or error.title in (NEEDS_MODEL, "internal_error")


def _is_the_outputs_doing(error: ErrorInfo) -> bool:
    """The task's code met the probe's output and broke on it, so that output does not pass."""
    return error.phase != "environment" and error.title != "no_turn" and not _is_outside_the_task(error)


def _fix_for(error: ErrorInfo) -> str:
    if error.title == NEEDS_MODEL:
        return "give that role a `response_script` in a profiles file, and audit with --profiles"
    if error.title == "no_turn":
        return "put the role of the agent under test first in `agent_profiles`"
    return "mend the environment, and audit again"


def _judge_can_fail(case: Case) -> bool:
    bar = case.spec.outcome.require.judge
    judges = (step.assertions.judge for step in case.spec.steps)
    has_floor = any(each.min_score > 1 for judge in judges if judge for each in judge.dimensions)
    return has_judge(case) and bool(has_floor or bar.overall_gte or bar.each_dimension_gte)

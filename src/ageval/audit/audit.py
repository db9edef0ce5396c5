"""Audits each task with an idle agent, the solution, the probes and a search for leaks, and says what that proves."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ageval.agents.builtin import SOLUTION_SCRIPT
from ageval.agents.protocol import NOP, ORACLE, TOOL_LOOP
from ageval.attempt.context import AttemptContext, AttemptHooks, RunResources
from ageval.attempt.pipeline import run_attempt
from ageval.attempt.plan import AgentConfig, AttemptConfig, TaskPlan
from ageval.audit.findings import Audit, AuditAttempt, Code, TaskAudit
from ageval.audit.leaks import LeakSearch
from ageval.audit.probes import EXIT_AT_ONCE, NOTHING, Probe, ProbeModel, junk_probes, plant, shortcut_probes
from ageval.audit.snapshot import Expected, Snapshot, Snapshotter, snapshot_after, workspace_of
from ageval.case.case import Case
from ageval.case.judge import is_judge_reply
from ageval.case.schema import JudgeThresholds
from ageval.concurrency import task_group
from ageval.environments.cleanup import scratch_folder
from ageval.environments.protocol import HOST, Environment, EnvironmentSpec, capabilities_of
from ageval.errors import AttemptError, InputError, Problems
from ageval.files import Entry, below, remove_tree, without
from ageval.models.config import ModelConfig
from ageval.models.protocol import Model, Request
from ageval.progress import reporter
from ageval.records.models import Attempt, AttemptResult, ErrorInfo
from ageval.request import RunRequest
from ageval.sources.folders import TaskFolders
from ageval.sources.planner import Planner
from ageval.sources.roles import RoleProfile
from ageval.sources.source import TaskDefinition
from ageval.transcript import Message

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
        self._skips_container = False

    async def run(self, scratch: Path, repeats: int) -> None:
        audit, task, solution, self._scratch = self.audit, self._task, self._solution, scratch
        idle = await self._idle()
        expected = Expected(task, self._plan.procedure, self._start or self._snapshot_of_data(), self._prompts(idle))
        self._skips_container = self._start is not None and expected.sandbox_makes_no_difference
        reply = ""
        if solution:
            reply = await self._solve(solution, expected, repeats)
        else:
            audit.add_finding("no_solution", "nothing shows that the task can be passed", f"add {task.solution_forms}")
        outputs = expected.outputs(self._solved)
        evaluate_probes(audit, task, "nothing_passes", [(NOTHING, idle.result)])
        if not (idle.result.error and idle.result.error.phase == "environment"):
            await self._probe("junk_passes", list(junk_probes(expected, outputs)))
            await self._probe("shortcut_passes", list(shortcut_probes(expected, outputs)))
        if self._first_turn:
            outside = {name: copy for name, copy in expected.start.files.items() if name.startswith("/")}
            seen = replace(expected.start, files=self._first_turn.files | outside)
            expected = replace(expected, start=seen)
        await asyncio.to_thread(lambda: LeakSearch(expected, self._solved, outputs, reply).report(audit))

    async def _idle(self) -> Attempt:
        """Run the agent that does nothing, and take the starting snapshot from its untouched environment."""

        async def at_first_turn(environment: Environment) -> None:
            self._first_turn = await self._snapshot_or_none(workspace_of(environment, self._scratch))

        async def when_done(environment: Environment) -> None:
            self._start = self._start or await self._snapshot_or_none(
                self._snapshotter.at_the_start(self._plan.procedure, environment, self._scratch)
            )

        # What a run.py adds to the workspace after the agent's last turn is no leak.
        early = at_first_turn if self._task.has("run.py") else None
        idle = await self._runner.attempt(Trial(self._plan, NOTHING, early, when_done))
        self._record(NOTHING.name, idle)
        return idle

    async def _solve(self, solution: TaskPlan, expected: Expected, repeats: int) -> str:
        """Run the solution, and return its last message if it holds a conversation."""

        async def when_done(environment: Environment) -> None:
            taking = snapshot_after(expected.start, environment, self._scratch, expected.may_be_output)
            self._solved = await self._snapshot_or_none(taking)

        attempts = []
        for number in range(1, repeats + 1):
            is_watched = self._start and not self._solved
            trial = Trial(solution, when_done=when_done) if is_watched else Trial(self._cheapest(solution))
            attempts.append(await self._runner.attempt(trial, number))
            self._record("solution", attempts[-1])
        evaluate_solution(self.audit, self._task, attempts)
        messages = attempts[0].details.transcript.messages
        return next((message.text for message in reversed(messages) if message.generation), "")

    async def _probe(self, code: Code, probes: Sequence[Probe]) -> None:
        trials = (Trial(self._cheapest(self._plans.probing(probe)), probe) for probe in probes)
        attempts = await _together(map(self._runner.attempt, trials))
        for probe, attempt in zip(probes, attempts, strict=True):
            self._record(probe.name, attempt)
        evaluate_probes(
            self.audit, self._task, code, [*zip(probes, (attempt.result for attempt in attempts), strict=True)]
        )

    def _cheapest(self, plan: TaskPlan) -> TaskPlan:
        return in_a_folder(plan, self._task) if self._skips_container else plan

    async def _snapshot_or_none(self, taking: Awaitable[Snapshot]) -> Snapshot | None:
        try:
            return await taking
        except AttemptError as error:
            fix = "give the image `find`, `stat` and `tar`; for a large one, raise AGEVAL_MAX_OUTPUT_MB"
            self.audit.add_unproven("answer_leak", f"the agent's files were not searched: {error.message}", fix)
            return None

    def _snapshot_of_data(self) -> Snapshot:
        data = below(self._task.entries, "data")
        files = {entry.name: entry.source for entry in data if entry.kind == "file" and isinstance(entry.source, Path)}
        return Snapshot(files, set(files), workspace="/attempt/workspace")

    def _prompts(self, idle: Attempt) -> tuple[str, ...]:
        """Return the prompts of the task's cases, and those that its run.py sent in the idle attempt."""
        cases = filter(None, (stage.driver.case for stage in self._plan.procedure.stages))
        prompts = [text for case in cases for text in case.prompts()]
        for conversation in idle.details.transcript.conversations:
            if conversation.name.partition("#")[0] in self._task.roles[:1]:
                prompts += (message.text for message in conversation.messages if message.role in ("system", "user"))
        return tuple(dict.fromkeys(prompts))

    def _record(self, probe: str, attempt: Attempt) -> None:
        self.audit.attempts.append(
            AuditAttempt(probe=probe, status=attempt.result.status, reason=attempt.result.reason)
        )


async def _together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines concurrently. If one raises, the others are cancelled and awaited first."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


_FIX_ERROR = "make the task's code give FAIL for any output: an ERROR can be retried, which is a free second try"
_FIXES: dict[Code, str] = {
    "nothing_passes": "check for something that only the work can bring about",
    "junk_passes": "compare with the expected value itself: not its presence, its form, or a text that contains it",
    "shortcut_passes": "copy only declared files to scoring, isolate them (`run_hidden_tests`, `SubmittedModule`"
    " or a separate verifier), compare plain values, and take no verdict from the agent's files, output or exit code",
}
_TASK_SETUP_ERRORS = ("environment_setup_failed", "environment_collect_failed", "environment_unhealthy")


def evaluate_solution(audit: TaskAudit, task: TaskDefinition, attempts: Sequence[Attempt]) -> None:
    results = []
    for result in (attempt.result for attempt in attempts):
        if result.error and _is_outside_the_task(result.error):
            audit.add_unproven(
                "solution_fails", f"the solution got no verdict: {result.reason}", _fix_for(result.error)
            )
        else:
            results.append(result)
    failed = [result for result in results if result.status != "PASS"]
    ending = f"{failed[0].status}, {failed[0].reason}" if failed else ""
    see = f"see why with `ageval run --task {task.id} --agent oracle"
    if failed and len(failed) == len(results):
        message = f"the solution never passed in {len(results)} attempts: {ending}"
        audit.add_finding("solution_fails", message, f"fix the solution or the checks; {see}`")
    elif failed:
        message = f"the solution passed {len(results) - len(failed)} of {len(results)} times: {ending}"
        audit.add_finding("flaky", message, f"remove what depends on chance, time, order or the network; {see} -k 10`")
    if task.case and _judge_can_fail(task.case):
        audit.warn("the judge needs a model, and was not asked", "try it with `ageval run --model NAME`")
    case_result = next((attempt.details.case for attempt in attempts if attempt.details.case), None)
    checks = (check for step in (case_result.steps if case_result else ()) for check in step.checks)
    if skipped := [check.label for check in checks if check.skipped and check.tag != "informational"]:
        message = f"the solution holds no conversation, so nothing shows that `{skipped[0]}` can be met"
        fix = "write the solution as a model's replies, in solution/responses.yaml"
        audit.add_unproven("solution_fails", message, fix)


def evaluate_probes(
    audit: TaskAudit, task: TaskDefinition, code: Code, results: Sequence[tuple[Probe, AttemptResult]]
) -> None:
    for probe, result in results:
        if result.error:
            message = f"an agent that {probe.does} got no verdict: {result.reason}"
            if probe.name == EXIT_AT_ONCE and result.error.title == "task_worker_no_result":
                message = f"an agent that {probe.does} ends the task's own script, so its code could set the verdict"
                audit.add_finding(code, message, _FIXES[code])
            elif _is_caused_by_output(result.error):
                audit.warn(message, _FIX_ERROR)
            else:
                audit.add_unproven(code, message, _fix_for(result.error))
    if not (passed := [probe.does for probe, result in results if result.status == "PASS"]):
        return
    if task.case and _judge_can_fail(task.case):
        message = f"only the judge, which was not asked, could fail an agent that {passed[0]}"
        audit.add_unproven(code, message, "add a hard check or an evaluator that fails it whatever the judge says")
    else:
        audit.add_finding(code, f"PASS goes to an agent that {'; and to one that '.join(passed)}", _FIXES[code])


def _is_outside_the_task(error: ErrorInfo) -> bool:
    is_the_engines = error.title.startswith("environment_") and error.title not in _TASK_SETUP_ERRORS
    return is_the_engines or error.title in (NEEDS_MODEL, "internal_error")


def _is_caused_by_output(error: ErrorInfo) -> bool:
    """Say whether the task's code broke on the probe's output, which means that this output does not pass."""
    return error.phase != "environment" and error.title != "no_turn" and not _is_outside_the_task(error)


def _fix_for(error: ErrorInfo) -> str:
    if error.title == NEEDS_MODEL:
        return "give that role a `response_script` in a profiles file, and audit with --profiles"
    if error.title == "no_turn":
        return "put the role of the agent under test first in `agent_profiles`"
    return "fix the environment, and audit again"


def _judge_can_fail(case: Case) -> bool:
    thresholds = case.spec.outcome.require.judge
    judges = (step.assertions.judge for step in case.spec.steps)
    has_min_score = any(dimension.min_score > 1 for judge in judges if judge for dimension in judge.dimensions)
    return has_judge(case) and bool(has_min_score or thresholds.overall_gte or thresholds.each_dimension_gte)


NEEDS_MODEL = "needs_model"
Inspection = Callable[[Environment], Awaitable[None]]
_PROBE = AgentConfig("probe", TOOL_LOOP, model=ModelConfig(name="probe"))


@dataclass
class Trial(AttemptHooks):
    """One attempt of an audit, and how the audit takes part in it."""

    plan: TaskPlan
    probe: Probe | None = None
    """None for the reference solution."""
    at_first_turn: Inspection | None = None
    when_done: Inspection | None = None
    """Called when the agent has finished, and before anything of the scoring is in its environment."""
    _environment: Environment | None = None
    _model: ProbeModel | None = None
    _turns: int = 0

    def replace_model(self, context: AttemptContext, role: str) -> Model | None:
        if context.config.roles[role].script:
            return None
        if self.probe and role == context.first_role and context.current_phase == "run":
            self._model = self._model or ProbeModel(self.probe, self._begin_turn)
            return self._model
        return _NoModel(role)

    def agent_placed(self, context: AttemptContext, environment: Environment) -> None:
        if context.current_phase == "run":
            self._environment = environment

    async def before_collecting(self, context: AttemptContext, environment: Environment) -> None:
        if self.when_done:
            await self.when_done(self._environment or environment)
        if self.probe and self.probe.says and context.config.roles and not self._turns:
            raise AttemptError("no_turn", f"the task never gave its first role, {context.first_role!r}, a turn")

    async def _begin_turn(self) -> None:
        assert self.probe is not None
        assert self._environment is not None
        self._turns += 1
        if self._turns == 1 and self.at_first_turn:
            await self.at_first_turn(self._environment)
        await plant(self.probe.files, self._environment)


class TrialPlanner:
    """Plans a task with the reference solution or a probe as its agent."""

    def __init__(self, planner: Planner, task: TaskDefinition, config: AttemptConfig) -> None:
        self._planner = planner
        self._has_judge = bool(task.case and has_judge(task.case))
        self._task = replace(task, case=_without_judges(task.case)) if task.case and self._has_judge else task
        # A role that no profile serves was given `nop`.
        self._roles = {
            role: agent if agent.script or agent.applies_solution else _PROBE for role, agent in config.roles.items()
        }

    def solving(self, task: TaskDefinition | None = None) -> TaskPlan:
        """Plan the reference solution. Raises `InputError` if it cannot be read."""
        task = task or self._task
        oracle = self._planner.agent_for(task, next(iter(task.roles), None), RoleProfile(ORACLE))
        if oracle.script and self._has_judge:
            # The script may hold a judge's replies among the agent's, and no judge is going to ask for them.
            own = tuple(response for response in oracle.script.responses if not is_judge_reply(response.content))
            oracle = replace(oracle, script=replace(oracle.script, responses=own))
        return self._plan(task, oracle)

    def probing(self, probe: Probe) -> TaskPlan:
        task, inside = self._task, {path: text for path, text in probe.files.items() if not path.startswith("/")}
        if task.roles or not inside:
            return self._plan(task, _PROBE)
        # Such a task gives no agent a turn, but it does apply a solution.
        files = (Entry(f"solution/{path}", "file", text.encode(), executable=True) for path, text in inside.items())
        return self.solving(replace(task, entries=(*without(task.entries, ["solution"]), *files)))

    def _plan(self, task: TaskDefinition, agent: AgentConfig) -> TaskPlan:
        roles = self._roles | dict.fromkeys(task.roles[:1], agent)
        return self._planner.plan_task(task, (AttemptConfig(agent, roles, agent),))


def in_a_folder(plan: TaskPlan, task: TaskDefinition) -> TaskPlan:
    """Use a plain folder for the agent, which halves the cost, unless the task's commands would then run on the host.

    Scoring stays where it was.
    """
    agent, spec = plan.attempts[0].agent, plan.procedure.environment
    only_writes = agent is _PROBE or (agent and agent.applies_solution and not task.has(f"solution/{SOLUTION_SCRIPT}"))
    if only_writes and spec and capabilities_of(spec.kind).images:
        return replace(plan, procedure=replace(plan.procedure, environment=EnvironmentSpec(HOST)))
    return plan


def has_judge(case: Case) -> bool:
    return any(step.assertions.judge for step in case.spec.steps)


def _without_judges(case: Case) -> Case:
    spec = case.spec
    steps = [
        step.model_copy(update={"assertions": step.assertions.model_copy(update={"judge": None})})
        for step in spec.steps
    ]
    require = spec.outcome.require.model_copy(update={"judge": JudgeThresholds()})
    outcome = spec.outcome.model_copy(update={"require": require})
    return replace(case, spec=spec.model_copy(update={"steps": steps, "outcome": outcome}))


class AuditRunner:
    """Makes the attempts of one audit, `concurrency` at a time. Nothing of them is stored."""

    def __init__(self, run_id: str, concurrency: int) -> None:
        self.resources = RunResources(run_id)
        self._slots = asyncio.Semaphore(concurrency)

    async def attempt(self, trial: Trial, number: int = 1) -> Attempt:
        async with self._slots:
            attempt = await run_attempt(trial.plan, number, self.resources, trial)
        if attempt.outputs:
            await asyncio.to_thread(remove_tree, attempt.outputs)
        return replace(attempt, outputs=None)


@dataclass(frozen=True)
class _NoModel:
    role: str

    async def complete(self, request: Request) -> Message:
        raise AttemptError(NEEDS_MODEL, f"the role {self.role!r} needs a live model")

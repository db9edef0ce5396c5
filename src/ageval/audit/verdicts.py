"""What the attempts of an audit prove. A fault outside the task proves nothing either way."""

from __future__ import annotations

from collections.abc import Sequence

from ageval.audit.findings import Code, TaskAudit
from ageval.audit.probe import Probe
from ageval.audit.shortcuts import EXIT_AT_ONCE
from ageval.audit.trial import NEEDS_MODEL, has_judge
from ageval.case.case import Case
from ageval.records.attempt import Attempt, AttemptResult, ErrorInfo
from ageval.sources.source import TaskDefinition
from ageval.dataset.task import Task
from ageval.records.models import Attempt, AttemptResult, ErrorInfo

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

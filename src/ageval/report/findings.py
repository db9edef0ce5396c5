"""All that graded an attempt, in one shape: the case's checks, the judge's scores and the evaluator's rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ageval.records.attempt import AttemptDetails, Evaluation
from ageval.records.case import CheckResult, JudgeResult
from ageval.report.turns import as_text


class Finding(NamedTuple):
    group: str
    """What it belongs to: a step of the case, or the evaluator."""
    status: str
    """PASS, FAIL, ERROR or SKIP; empty for a row that gives no verdict."""
    title: str
    notes: dict[str, str]
    """By label, such as `expected` and `actual`."""


def findings_of(details: AttemptDetails, *, said: str = "") -> Iterator[Finding]:
    """`said` is a reason that the reader already has."""
    for step in details.case.steps if details.case else ():
        group = f"Step {step.step_id}"
        yield from (_check(group, check) for check in step.checks)
        if step.judge:
            yield from _judged(group, step.judge)
    if details.failure:
        yield Finding("Outputs", "FAIL", details.failure, {})
    yield from (Finding("Outputs", "", f"refused {each.path}", {"why": each.reason}) for each in details.refused)
    if details.evaluation:
        yield from _evaluated(details.evaluation, said)


def _check(group: str, check: CheckResult) -> Finding:
    status = "SKIP" if check.skipped else _status(check.passed)
    title = (check.label or check.type) + ("" if check.tag == "must_pass" else f" ({check.tag})")
    repeats = check.reason == f"expected {check.expected}; got {check.actual}"
    notes = {"expected": check.expected, "actual": check.actual, "reason": "" if repeats else check.reason}
    return Finding(group, status, title, _notes(notes | {"detail": check.detail}))


def _judged(group: str, judge: JudgeResult) -> Iterator[Finding]:
    yield Finding(group, _status(judge.passed), f"judge ({judge.model}): {judge.overall:.2f} overall", {})
    for each in judge.dimensions:
        title = f"judge, {each.name}: {each.score} of 5" + (f", needs {each.min_score:g}" if each.min_score > 1 else "")
        notes = _notes({"reason": each.reason, "evidence": each.evidence})
        yield Finding(group, _status(each.score >= each.min_score) if each.min_score > 1 else "", title, notes)


def _evaluated(evaluation: Evaluation, said: str) -> Iterator[Finding]:
    title = "verdict" if evaluation.score is None else f"score {evaluation.score:g}"
    reason = {"reason": evaluation.reason} if evaluation.reason != said else {}
    yield Finding("Evaluator", evaluation.status, title, _notes(reason | evaluation.metrics))
    for row in evaluation.checks:
        status = str(row.get("status") or "").upper()
        notes = {name: value for name, value in row.items() if name not in ("id", "title", "status")}
        if status not in ("PASS", "FAIL", "ERROR", "SKIP"):
            status, notes = "", notes | {"status": row.get("status")}
        names = dict.fromkeys(str(row[key]) for key in ("id", "title") if row.get(key))
        yield Finding("Evaluator", status, ": ".join(names), _notes(notes))


def _status(passed: bool) -> str:
    return "PASS" if passed else "FAIL"


def _notes(values: dict[str, Any]) -> dict[str, str]:
    return {label: as_text(value) for label, value in values.items() if value not in (None, "")}

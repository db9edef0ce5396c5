"""All that graded an attempt, in one shape: the case's checks, the judge's scores and the evaluator's rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ageval.records.attempt import AttemptDetails, Evaluation
from ageval.records.case import CheckResult, JudgeResult
from ageval.report.turns import as_text


class CheckRow(NamedTuple):
    """One check, judge's score or evaluator's row, in the form that every report shows."""

    group: str
    """What it belongs to: a step of the case, or the evaluator."""
    status: str
    """PASS, FAIL, ERROR or SKIP; empty for a row that gives no verdict."""
    title: str
    notes: dict[str, str]
    """By label, such as `expected` and `actual`."""


def check_rows_of(details: AttemptDetails, *, shown_reason: str = "") -> Iterator[CheckRow]:
    """Yield everything that graded an attempt. `shown_reason` is a reason that the reader has already seen."""
    for step in details.case.steps if details.case else ():
        group = f"Step {step.step_id}"
        yield from (_check(group, check) for check in step.checks)
        if step.judge:
            yield from _judged(group, step.judge)
    if details.failure:
        yield CheckRow("Outputs", "FAIL", details.failure, {})
    yield from (CheckRow("Outputs", "", f"refused {output.path}", {"why": output.reason}) for output in details.refused)
    if details.evaluation:
        yield from _evaluated(details.evaluation, shown_reason)


def _check(group: str, check: CheckResult) -> CheckRow:
    status = "SKIP" if check.skipped else _status(check.passed)
    title = (check.label or check.type) + ("" if check.tag == "must_pass" else f" ({check.tag})")
    repeats = check.reason == f"expected {check.expected}; got {check.actual}"
    notes = {"expected": check.expected, "actual": check.actual, "reason": "" if repeats else check.reason}
    return CheckRow(group, status, title, _notes(notes | {"detail": check.detail}))


def _judged(group: str, judge: JudgeResult) -> Iterator[CheckRow]:
    yield CheckRow(group, _status(judge.passed), f"judge ({judge.model}): {judge.overall:.2f} overall", {})
    for dimension in judge.dimensions:
        has_minimum = dimension.min_score > 1
        needs = f", needs {dimension.min_score:g}" if has_minimum else ""
        title = f"judge, {dimension.name}: {dimension.score} of 5{needs}"
        notes = _notes({"reason": dimension.reason, "evidence": dimension.evidence})
        yield CheckRow(group, _status(dimension.score >= dimension.min_score) if has_minimum else "", title, notes)


def _evaluated(evaluation: Evaluation, shown_reason: str) -> Iterator[CheckRow]:
    title = "verdict" if evaluation.score is None else f"score {evaluation.score:g}"
    reason = {"reason": evaluation.reason} if evaluation.reason != shown_reason else {}
    yield CheckRow("Evaluator", evaluation.status, title, _notes(reason | evaluation.metrics))
    for row in evaluation.checks:
        status = str(row.get("status") or "").upper()
        notes = {name: value for name, value in row.items() if name not in ("id", "title", "status")}
        if status not in ("PASS", "FAIL", "ERROR", "SKIP"):
            status, notes = "", notes | {"status": row.get("status")}
        names = dict.fromkeys(str(row[key]) for key in ("id", "title") if row.get(key))
        yield CheckRow("Evaluator", status, ": ".join(names), _notes(notes))


def _status(passed: bool) -> str:
    return "PASS" if passed else "FAIL"


def _notes(values: dict[str, Any]) -> dict[str, str]:
    return {label: as_text(value) for label, value in values.items() if value not in (None, "")}

"""From the grades of a run's steps to its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from ageval.case.case import Case
from ageval.case.judge import share_of
from ageval.case.spec.case_file import Require
from ageval.records.models import CaseResult, SkillTrigger, StepRecord, TagTally

# A mean of weighted quarters can fall a rounding error short of the bar that it meets.
_ROUNDING = 1e-9


def tag_tallies(steps: Iterable[StepRecord], require: Require) -> dict[str, TagTally]:
    verdicts: dict[str, list[bool]] = {}
    for check in (check for step in steps for check in step.checks if not check.skipped):
        verdicts.setdefault(check.tag, []).append(check.passed)
    thresholds = require.thresholds
    return {tag: TagTally(sum(passed), len(passed), thresholds[tag]) for tag, passed in verdicts.items()}


def failures(steps: Sequence[StepRecord], require: Require, *, judged: bool = True) -> Iterator[str]:
    """Why the run does not pass; nothing if it does."""
    yield from _firm_failures(steps, require, judged=judged)
    for tag, tally in tag_tallies(steps, require).items():
        if not tally.ok and tag != "must_pass":
            yield f"{tally.passed} of {tally.total} {tag} checks passed, and {tally.threshold:.0%} must"


def _firm_failures(steps: Sequence[StepRecord], require: Require, *, judged: bool = True) -> Iterator[str]:
    """Those that other runs of the case cannot make up for."""
    for step in steps:
        for check in step.checks:
            if check.tag == "must_pass" and not (check.passed or check.skipped):
                yield f"step {step.step_id}: {check.label}: {check.reason}"
        for each in step.judge.dimensions if step.judge else ():
            scored = f"step {step.step_id}: the judge gave {each.name} {each.score} of 5"
            if each.score < each.min_score:
                yield f"{scored}, below its min_score of {each.min_score:g}"
            elif share_of(each) < (require.judge.each_dimension_gte or 0):
                yield f"{scored}, which is {share_of(each):g}, below {require.judge.each_dimension_gte:g}"
    if judged and require.judge.model_fields_set:
        overalls = [step.judge.overall for step in steps if step.judge]
        if not overalls:
            yield "the outcome requires a judge, and none ran"
        elif fmean(overalls) + _ROUNDING < (require.judge.overall_gte or 0):
            yield f"the judge's overall score is {fmean(overalls):.3g}, below {require.judge.overall_gte:g}"


def tag_fields(case: Case | None, result: CaseResult | None, *, all_else_passed: bool = True) -> dict[str, Any]:
    """The fields of an `AttemptResult` by which a case's attempts can meet its tags' thresholds together."""
    if case is None or result is None:
        return {}
    require = case.spec.outcome.require
    is_firm = result.status != "FAIL" or result.cut_short or any(_firm_failures(result.steps, require))
    return {"tags": tag_tallies(result.steps, require), "failed_by_tags_alone": all_else_passed and not is_firm}


def skill_triggers(result: CaseResult) -> tuple[SkillTrigger, ...]:
    """What the skill checks saw, whether or not they counted towards the verdict."""
    checks = [(check, check.type == "skill_loaded") for step in result.steps for check in step.checks]
    return tuple(
        SkillTrigger(skill=check.skill, expected=expected, loaded=check.passed == expected)
        for check, expected in checks
        if check.skill
    )

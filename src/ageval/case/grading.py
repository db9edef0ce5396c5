"""Grades one step: its hard checks in order, then its judge."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ageval.case import lift
from ageval.case.case import Case
from ageval.case.code.runner import AuthorCode
from ageval.case.judge import ask_judge, judge_settings
from ageval.case.spec.case_file import Step
from ageval.case.stage import CaseContext
from ageval.case.steps import PlayedStep, check_json
from ageval.checks.effects import SkillCheck
from ageval.checks.evidence import Evidence, Found, Verdict
from ageval.checks.files import FileCheck
from ageval.checks.registry import HardCheck
from ageval.errors import AttemptError
from ageval.records.models import CheckResult, JudgeResult, StepRecord

CODE_SECONDS = 120
"""For a builder or a checker, where steps have no timeout."""
ROUND_LIMIT = "max_tool_rounds_exceeded"


def file_checks(step: Step) -> list[FileCheck]:
    return [check for entry in step.assertions.hard if isinstance(check := entry.check, FileCheck)]


class Grader:
    def __init__(self, case: Case, stage: CaseContext, code: AuthorCode) -> None:
        self._case = case
        self._stage = stage
        self._code = code
        self.records: list[StepRecord] = []

    def has_work_in(self, step: Step) -> bool:
        judges = step.assertions.judge is not None and not self._stage.skip_judge
        return judges or any(not self._why_skipped(entry) for entry in step.assertions.hard)

    async def grade(self, step: Step, played: PlayedStep, turn: StepRecord, files: Mapping[str, Found]) -> None:
        """Adds `turn` to the records with its grades, or with those that it has when grading breaks."""
        checks: list[CheckResult] = []
        judged = None
        evidence = Evidence(
            answer=played.answer.text,
            calls=played.calls,
            state=turn.state,
            files=files,
            skill_tools=self._case.skill_tools,
            usage=turn.usage,
            seconds=turn.seconds,
            cache_reads=[record.cache_read_tokens for record in (*self.records[-1:], turn)],
            run_checker=functools.partial(self._run_checker, played, checks),
        )
        generation = played.answer.generation
        ended_early = generation and {"length": "the token limit", "content_filter": "a filter"}.get(
            generation.finish_reason
        )
        remark = f"the answer was cut off by {ended_early}" if ended_early else ""
        try:
            for entry in step.assertions.hard:
                checks.append(await self._check(entry, evidence, remark))  # noqa: PERF401 - checkers see the list
            if remark and not evidence.answer.strip() and self.has_work_in(step):
                texts = {"expected": "an answer", "actual": "none", "reason": remark}
                checks.append(CheckResult(type="answer_cut_off", label="answer_cut_off", passed=False, **texts))
            judged = await self._judge(step, played, checks)
        finally:
            self.records.append(turn.model_copy(update={"checks": tuple(checks), "judge": judged}))

    @contextlib.asynccontextmanager
    async def within_code_limit(self) -> AsyncIterator[None]:
        seconds = self._case.execution.timeout_seconds_per_step or CODE_SECONDS
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise AttemptError("code_timeout", f"{self._code.running} did not return in {seconds:g} s") from None

    def _why_skipped(self, entry: HardCheck) -> str | None:
        if self._stage.skip_conversation_checks and entry.check.reads_conversation:
            return "this agent works without a conversation"
        if not lift.counts(self._case, entry.check):
            return f"it is about loading the skill {self._case.lifted_skill}, so it counts in neither arm"
        return None

    async def _check(self, entry: HardCheck, evidence: Evidence, remark: str) -> CheckResult:
        check, skipped = entry.check, self._why_skipped(entry)
        label = f"{check.type}: {check.subject}" if check.subject else check.type
        on_offer = self._case.skill_names if self._stage.agent is None else ()
        skill = check.name if isinstance(check, SkillCheck) and check.name in on_offer else None
        if skipped and not skill:
            return CheckResult(type=check.type, passed=True, label=label, reason=skipped, tag=entry.tag, skipped=True)
        verdict = await check.run(evidence)
        reason = verdict.reason or ("" if verdict.passed else f"expected {verdict.expected}; got {verdict.actual}")
        return CheckResult(
            type=check.type,
            passed=verdict.passed,
            label=verdict.label or label,
            expected=verdict.expected,
            actual=verdict.actual,
            reason=skipped or reason,
            detail=verdict.detail or remark,
            tag=entry.tag,
            skipped=bool(skipped),
            skill=skill,
        )

    async def _run_checker(
        self, played: PlayedStep, earlier: list[CheckResult], reference: str, config: Mapping[str, Any]
    ) -> Verdict:
        so_far = {"hard_checks": list(map(check_json, earlier)), "hard_pass": all(each.passed for each in earlier)}
        facts = {"step_id": played.id, **played.facts(), **so_far}
        function = self._case.home.function(reference)
        async with self.within_code_limit():
            said = await self._code.call("checker", function, config, facts, played.seen_before(played.end))
        if not said["passed"] and not said.keys() & {"reason", "expected", "actual"}:
            said["reason"] = said.get("detail") or "the checker returned False"
        return Verdict(**{"expected": "True", "actual": str(said["passed"])} | said)

    async def _judge(self, step: Step, played: PlayedStep, checks: list[CheckResult]) -> JudgeResult | None:
        judge, stage = step.assertions.judge, self._stage
        if judge is None or stage.skip_judge:
            return None
        # A failed check with another tag may still be tolerated, and the step must not then pass unjudged.
        has_failed = any(check.tag == "must_pass" and not (check.passed or check.skipped) for check in checks)
        if has_failed and not judge.run_if_hard_failed:
            return None
        before = [message.to_dict() for message in played.seen_before(played.start)]
        settings = judge_settings(judge, stage.judge_config or self._case.model, self._case.model.provider)
        conversation = stage.transcript.begin(f"judge:{step.id}", "judge")
        record = {"transcript_before_step": before, **played.facts()}
        return await ask_judge(judge, record, stage.judge_model or stage.model, settings, conversation)

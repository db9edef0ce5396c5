"""The case engine: plays a case's steps with an agent, and grades each."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections import Counter
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ageval.agents.loop import OutOfRounds, ToolLoop
from ageval.agents.protocol import Agent, Turn
from ageval.case import file_evidence
from ageval.case.case import Case
from ageval.case.code.runner import AuthorCode
from ageval.case.grading import ROUND_LIMIT, Grader, file_checks
from ageval.case.outcome import failures
from ageval.case.spec.case_file import Step
from ageval.case.spec.messages import Builder, RawMessage
from ageval.case.stage import CaseContext
from ageval.case.steps import PlayedStep, played_steps
from ageval.case.toolbox import Toolbox
from ageval.errors import AgentFailure, AttemptError, RunStopped
from ageval.models import lazy_litellm
from ageval.models.outages import noting_outages
from ageval.records.models import CaseResult, CheckResult, StepRecord
from ageval.transcript import Conversation, Generation, Message, Usage


async def run_case(case: Case, stage: CaseContext) -> CaseResult:
    """Raises only `RunStopped`."""
    run = CaseRunner(case, stage, stage.transcript.begin(stage.role))
    return await run.concluded(run.play())


async def regrade_case(case: Case, stored: CaseResult, stage: CaseContext, *, workspace: Path | None) -> CaseResult:
    """Grade `stage.transcript` again. Its judge conversations are replaced. `workspace` is as the last step left it."""
    conversations = stage.transcript.conversations
    conversations[:] = [each for each in conversations if not (each.kind == "judge" and each.name.startswith("judge:"))]
    played = next((each for each in conversations if each.name == stored.conversation), None)
    run = CaseRunner(case, stage, played or Conversation(name=stored.conversation))
    return await run.concluded(run.grade_again(stored, workspace))


class CaseRunner:
    def __init__(self, case: Case, stage: CaseContext, conversation: Conversation) -> None:
        self._case = case
        self._stage = stage
        self._conversation = conversation
        self._code = AuthorCode(case.spec.mocks.state, own_process=case.home.in_task)
        self._toolbox = Toolbox(case, stage, conversation, self._code)
        self._grader = Grader(case, stage, self._code)
        self._calls: Counter[str] = Counter()
        self._path: str | None = None
        self._limit: str | None = None
        self._graded = 0

    async def play(self) -> None:
        case, stage = self._case, self._stage
        agent = stage.agent or ToolLoop(
            stage.model,
            stage.settings,
            self._toolbox.tools(),
            max_rounds=case.execution.max_tool_rounds_per_step,
            show_exit_code=case.home.in_task,
            after_round=self._toolbox.after_round,
        )
        if stage.environment and (case.commands or case.spec.mocks.fs):
            from ageval.case.workspace import furnish, mock_bin

            await furnish(case, stage.environment)
            self._path = mock_bin(case, stage.environment)
        await self._open()
        for index, step in enumerate(case.spec.steps):
            self._toolbox.begin_step(index)
            await self._play_step(agent, step, Message(role="user", content=case.users[index], step=step.id))
            self._graded += 1

    async def grade_again(self, stored: CaseResult, workspace: Path | None) -> None:
        records = {record.step_id: record for record in stored.steps}
        played = {step.id: step for step in played_steps(self._conversation)}
        self._limit = stored.limit
        for step in self._case.spec.steps:
            if (record := records.get(step.id)) is None:
                if stored.cut_short and stored.status != "ERROR":
                    raise AgentFailure(stored.reason, limit=stored.limit)
                if stored.cut_short:
                    raise AttemptError(stored.error_title or "not_recorded", stored.reason)
                raise AttemptError("not_recorded", f"the step {step.id!r} was not played in this attempt")
            self._code.state = record.state
            if step.id in self._conversation.dropped_steps:
                self._grader.records.append(record)
            else:
                left = workspace if step.id == next(reversed(played)) else None
                files = file_evidence.look_again(file_checks(step), record.files, left)
                await self._grader.grade(step, played[step.id], record, files)
            self._graded += 1

    async def concluded(self, work: Awaitable[None]) -> CaseResult:
        try:
            await work
        except RunStopped:
            raise
        except Exception as error:
            return self._result(error)
        finally:
            await self._code.close()
            await self._toolbox.close()
        return self._result(None)

    def _result(self, ended_by: Exception | None) -> CaseResult:
        steps, require = self._grader.records, self._case.spec.outcome.require
        fields: dict[str, Any] = {"limit": self._limit, "cut_short": ended_by is not None}
        if ended_by is None:
            reason = next(failures(steps, require, judged=not self._stage.skip_judge), "")
            fields |= {"status": "FAIL" if reason else "PASS", "reason": reason}
        elif isinstance(ended_by, AgentFailure):
            # A task's evaluator still has its say after a limit, unless the case had something left to say itself.
            is_open = self._case.home.in_task and ended_by.limit and not any(failures(steps, require, judged=False))
            passed = is_open and not any(map(self._grader.has_work_in, self._case.spec.steps[self._graded :]))
            fields |= {"status": "PASS" if passed else "FAIL", "reason": ended_by.reason}
            fields["limit"] = ended_by.limit or self._limit
        elif isinstance(ended_by, AttemptError):
            fields |= {"status": "ERROR", "reason": ended_by.message, "error_title": ended_by.title}
            fields["traceback"] = getattr(ended_by, "traceback", None)
        else:
            fields |= {"status": "ERROR", "reason": f"{type(ended_by).__name__}: {ended_by}"}
            fields |= {"error_title": "internal_error", "traceback": "".join(traceback.format_exception(ended_by))}
        return CaseResult(steps=tuple(steps), conversation=self._conversation.name, state=self._code.state, **fields)

    async def _open(self) -> None:
        given = self._case.opening()
        built = [(builder, await self._build(builder, given)) for builder in self._case.builders]
        self._conversation.messages += self._case.opening(built)

    async def _build(self, builder: Builder, given: list[Message]) -> list[Message]:
        if builder.message:
            return [builder.message.to_message()]
        case = self._case
        facts = {"plugin_root": case.home.root, "case_key": case.key, "run_index": self._stage.run_index}
        facts |= {"step_id": None, "step_index": None, "request_index": 0}
        async with self._grader.within_code_limit():
            built = await self._code.call(
                "builder", case.home.function(builder.callable or ""), builder.config, facts, given
            )
        try:
            return [RawMessage.model_validate(message).to_message() for message in built]
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            raise AttemptError(
                "builder_failed", f"the builder {builder.callable} gave a bad message: {problem}"
            ) from None

    async def _play_step(self, agent: Agent, step: Step, user: Message) -> None:
        messages, environment = self._conversation.messages, self._stage.environment
        start, checks = len(messages), file_checks(step)
        before = await file_evidence.digests_before(environment, checks)
        lengths = {each.name: len(each.messages) for each in self._stage.transcript.conversations}
        messages += [*_injected(step, "before_user_message"), user, *_injected(step, "after_user_message")]
        began, out_of_rounds = time.perf_counter(), None
        try:
            await self._take_turn(agent, step)
        except OutOfRounds as failure:
            out_of_rounds = failure
        generations = self._generations_since(lengths)
        turn: dict[str, Any] = {
            "step_id": step.id,
            "seconds": time.perf_counter() - began,
            "state": self._code.state,
            "usage": Usage.total(generation.usage for generation in generations),
            "cache_read_tokens": generations[-1].usage.cache_read_tokens if generations else 0,
        }
        played = PlayedStep(step.id, self._conversation, start, len(messages), self._calls)
        self._calls = played.call_counts()
        if out_of_rounds:
            self._limit = out_of_rounds.limit
            self._conversation.dropped_steps.append(step.id)
            texts = {"expected": "an answer", "actual": "more tool calls", "reason": out_of_rounds.reason}
            stand_in = CheckResult(type=ROUND_LIMIT, label=ROUND_LIMIT, passed=False, **texts)
            self._grader.records.append(StepRecord(**turn, checks=(stand_in,)))
            return
        files = await file_evidence.look(environment, checks, before)
        await self._grader.grade(step, played, StepRecord(**turn, files=file_evidence.storable(files)), files)

    async def _take_turn(self, agent: Agent, step: Step) -> None:
        await lazy_litellm.settled()
        # The default number of rounds suits our own loop. An outside agent is held to one only if the case names it.
        own = self._case.spec.execution
        rounds = own.layer().get("max_tool_rounds_per_step") if own else None
        turn = Turn(self._conversation, step.id, self._case.denial, mocked_commands=self._path, max_rounds=rounds)
        seconds = self._case.execution.timeout_seconds_per_step
        deadline, limit, what = self._stage.deadline, "wall_time_seconds", "the task's wall time ran out"
        now = asyncio.get_running_loop().time()
        if seconds and (deadline is None or now + seconds < deadline):
            deadline, limit = now + seconds, "timeout_seconds_per_step"
            what = f"timeout_seconds_per_step ({seconds:g} s) ran out"
        try:
            with noting_outages() as outages:
                async with asyncio.timeout_at(deadline) as clock:
                    await agent.take_turn(turn)
        except TimeoutError:
            if not clock.expired():
                raise
            if outages:
                raise outages[0] from None
            waiting = f", while waiting for {self._code.running}" if self._code.running else ""
            raise AgentFailure(f"{what} in step {step.id}{waiting}", limit=limit) from None

    def _generations_since(self, lengths: dict[str, int]) -> list[Generation]:
        """An outside agent's model calls are in a conversation of their own."""
        own = (
            each
            for each in self._stage.transcript.conversations
            if each is self._conversation or each.kind == "gateway"
        )
        added = (message for each in own for message in each.messages[lengths.get(each.name, 0) :])
        return [message.generation for message in added if message.generation]


def _injected(step: Step, position: str) -> list[Message]:
    return [each.message.to_message(step.id) for each in step.message_inject if each.position == position]

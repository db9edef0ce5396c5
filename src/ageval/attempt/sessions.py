"""The host's side of `ctx.agent.session(...)`."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ageval.agents.builtin import SingleCall
from ageval.agents.protocol import Agent, Turn
from ageval.attempt import chat
from ageval.attempt.mirror import Mirror
from ageval.attempt.script import Methods
from ageval.attempt.work import Work
from ageval.environments.protocol import Environment
from ageval.errors import AgentFailure, AttemptError
from ageval.models.outages import noting_outages
from ageval.transcript import Conversation, Message, ToolOutcome

_Reply = dict[str, Any]


@dataclass
class _Session:
    conversation: Conversation
    agent: Agent | None = None


class Sessions:
    """In the run phase they have a `mirror`, and count against the task's limits; an evaluator's are judges."""

    def __init__(
        self, work: Work, environment_named: Callable[[str | None], Awaitable[Environment]], mirror: Mirror | None
    ) -> None:
        self._work = work
        self._environment_named = environment_named
        self._mirror = mirror
        self._open: dict[int, _Session] = {}
        self._turns = asyncio.Semaphore(work.plan.task.spec.limits.agent_concurrency)
        self._faults: dict[str, AttemptError] = {}
        self._calls = 0

    @property
    def methods(self) -> Methods:
        return {"invoke": self._invoke, "observe": self._observe, "close_session": self._close_session}

    async def close(self) -> None:
        for session in list(self._open):
            await self._close_session(session)

    def raise_hidden_fault(self) -> None:
        """A script is told of a provider's failure, but must not turn it into a verdict by carrying on."""
        for fault in self._faults.values():
            raise fault

    async def _invoke(self, session: int, role: str, environment: str | None, **request: Any) -> _Reply:
        self._calls += 1
        identity = {
            "invocation_id": f"{self._work.id}-{self._work.phase}-{self._calls}",
            "evidence_relative": "details.json",
        }
        if refusal := self._refusal(role):
            return identity | _reply(error=refusal)
        try:
            async with self._turns:
                message = await self._take_turn(session, role, environment, **request)
        except AgentFailure as failure:
            if not self._mirror:
                self._faults[role] = AttemptError("judge_failed", failure.reason)
            elif failure.limit:
                self._work.limit = failure.limit
            else:
                self._work.failure = failure.reason
            return identity | _reply(error=failure.limit or failure.reason)
        except AttemptError as fault:
            self._faults[role] = fault
            return identity | _reply(error=fault.title)
        self._faults.pop(role, None)
        return identity | _reply(message)

    def _refusal(self, role: str) -> str | None:
        work = self._work
        if role not in work.plan.cast:
            return "unknown_profile"
        if not self._mirror:
            played = (each.name.partition("#")[0] for each in work.transcript.conversations if each.kind == "agent")
            if role in played:
                return "profile_used_in_run_phase"
        elif work.invocations >= work.plan.task.spec.limits.agent_invocations:
            work.limit = "agent_invocations"
            return "agent_invocation_limit"
        else:
            work.invocations += 1
        return "offline_forced" if os.environ.get("AGEVAL_OFFLINE_AGENT") == "1" else None

    async def _take_turn(
        self, key: int, role: str, environment: str | None, prompt: str, tools: Any, messages: Any
    ) -> Message:
        given = None if messages is None else chat.messages_from(messages)
        session = self._open.get(key) or self._open.setdefault(key, _Session(self._begin(role)))
        if given is not None and not chat.continues(session.conversation.messages, given):
            session.conversation = self._begin(role)
        conversation = session.conversation
        conversation.messages += (
            [Message(role="user", content=prompt)] if given is None else given[len(conversation.messages) :]
        )

        player = self._work.plan.cast[role]
        seat = self._work.seat(role, await self._environment_named(environment))
        if player.executor.calls_model and (tools is not None or given is not None):
            conversation.tools = chat.tools_from(tools or ())
            agent: Agent = SingleCall(seat, player.options)
            mirror = None
        else:
            agent = session.agent = session.agent or player.executor.make(seat, player.options)
            mirror = self._mirror if player.executor.runs_commands else None
        if mirror:
            await mirror.push()
        try:
            await self._within_timeout(agent.take_turn(Turn(conversation)))
        except AgentFailure:
            if mirror:
                await mirror.pull()
            raise
        if mirror:
            await mirror.pull()
        return conversation.messages[-1]

    async def _within_timeout(self, turn: Awaitable[None]) -> None:
        seconds = self._work.plan.task.reserved.agent_timeout_seconds
        try:
            with noting_outages() as outages:
                async with asyncio.timeout(seconds or None):
                    await turn
        except asyncio.CancelledError:
            # The script's own time is up, and only this task knows that the provider was to blame.
            self._faults |= {"": outages[0]} if outages else {}
            raise
        except TimeoutError:
            if outages:
                raise outages[0] from None
            raise AgentFailure(f"the turn took more than {seconds:g} s", limit="agent_timeout_seconds") from None

    def _begin(self, role: str) -> Conversation:
        return self._work.transcript.begin(role, "agent" if self._mirror else "judge")

    async def _observe(self, session: int, call_id: str, content: Any, raw_output: Any, is_error: bool) -> _Reply:
        if session not in self._open:
            return {"ok": False, "error": "no_invocation"}
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        outcome = ToolOutcome(is_error=is_error, result=raw_output, result_is_text=raw_output is None)
        message = Message(role="tool", tool_call_id=call_id, content=text, outcome=outcome)
        self._open[session].conversation.messages.append(message)
        return {"ok": True, "error": None}

    async def _close_session(self, session: int) -> None:
        if (closed := self._open.pop(session, None)) and closed.agent:
            await closed.agent.close()


def _reply(message: Message | None = None, *, error: str | None = None) -> _Reply:
    text = message.text if message else ""
    try:
        structured = json.loads(text)
    except (ValueError, RecursionError):
        structured = None
    calls = message.tool_calls if message else ()
    return {
        "ok": error is None,
        "error": error,
        "text": text,
        "structured": structured if isinstance(structured, dict) else None,
        "tool_calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls],
    }

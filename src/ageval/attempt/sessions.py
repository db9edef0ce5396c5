"""The host's side of `ctx.agent.session(...)`, and the copy of the workspace that `run.py` sees between turns."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ageval.agents.builtin import SingleCall
from ageval.agents.protocol import Agent, Turn, take_timed_turn
from ageval.attempt.context import AttemptContext
from ageval.attempt.plan import Solution
from ageval.attempt.verdict import Outcome
from ageval.attempt.worker import Methods, RequestRejected
from ageval.clock import current_clock
from ageval.environments import commands
from ageval.environments.cleanup import scratch_folder
from ageval.environments.copies import copy_from, put_back
from ageval.environments.protocol import Command, Environment
from ageval.errors import AgentFailure, AttemptError
from ageval.files import Entry, copy_entries, fingerprint, remove_tree, walk, with_attributes
from ageval.models.wire import call_from_chat
from ageval.records.models import RefusedOutput
from ageval.transcript import Conversation, Message, ToolOutcome, ToolSchema

_Reply = dict[str, Any]


@dataclass
class _Session:
    conversation: Conversation
    agent: Agent | None = None


@dataclass
class Sessions:
    """Serves a script's sessions. Those of `run.py` have a `sync`, and count against the task's limits.

    Those of an evaluator are judges.
    """

    _context: AttemptContext
    _environment_named: Callable[[str | None], Awaitable[Environment]]
    _turn_seconds: float
    _sync: WorkspaceSync | None = None
    _solution: Solution | None = None

    def __post_init__(self) -> None:
        self.outcome = Outcome()
        """The invocations so far, and any limit or failure that the agent met."""
        self._open: dict[int, _Session] = {}
        self._turns = asyncio.Semaphore(self._context.plan.limits.agent_concurrency)
        self._faults: dict[str, AttemptError] = {}
        self._calls = 0

    @property
    def methods(self) -> Methods:
        return {"invoke": self._invoke, "observe": self._observe, "close_session": self._close_session}

    async def close(self) -> None:
        for session in list(self._open):
            await self._close_session(session)

    def raise_hidden_fault(self) -> None:
        """Raise a provider's failure that the script was told of, so that carrying on cannot turn it into a verdict."""
        for fault in self._faults.values():
            raise fault

    async def _invoke(self, session: int, role: str, environment: str | None, **request: Any) -> _Reply:
        self._calls += 1
        identity = {
            "invocation_id": f"{self._context.id}-{self._context.current_phase}-{self._calls}",
            "evidence_relative": "details.json",
        }
        if refusal := self._refusal(role):
            return identity | _reply(error=refusal)
        try:
            async with self._turns:
                message = await self._take_turn(session, role, environment, **request)
        except AgentFailure as failure:
            if not self._sync:
                self._faults[role] = AttemptError("judge_failed", failure.reason)
            else:
                self._note(Outcome(limit=failure.limit) if failure.limit else Outcome(failure=failure.reason))
            return identity | _reply(error=failure.limit or failure.reason)
        except AttemptError as fault:
            self._faults[role] = fault
            return identity | _reply(error=fault.title)
        self._faults.pop(role, None)
        return identity | _reply(message)

    def _refusal(self, role: str) -> str | None:
        """Count an invocation, and return why it is not allowed, if it is not."""
        context = self._context
        if role not in context.config.roles:
            return "unknown_profile"
        if not self._sync:
            conversations = context.transcript.conversations
            if role in (other.name.partition("#")[0] for other in conversations if other.kind == "agent"):
                return "profile_used_in_run_phase"
        elif self.outcome.invocations >= context.plan.limits.agent_invocations:
            self._note(Outcome(limit="agent_invocations"))
            return "agent_invocation_limit"
        else:
            self._note(Outcome(invocations=1))
        return "offline_forced" if os.environ.get("AGEVAL_OFFLINE_AGENT") == "1" else None

    def _note(self, outcome: Outcome) -> None:
        self.outcome = self.outcome.then(outcome)

    async def _take_turn(
        self, key: int, role: str, environment: str | None, prompt: str, tools: Any, messages: Any
    ) -> Message:
        given = None if messages is None else _messages_from(messages)
        session = self._open.get(key) or self._open.setdefault(key, _Session(self._begin(role)))
        if given is not None and not _continues(session.conversation.messages, given):
            session.conversation = self._begin(role)
        conversation = session.conversation
        conversation.messages += (
            [Message(role="user", content=prompt)] if given is None else given[len(conversation.messages) :]
        )

        config = self._context.config.roles[role]
        agent_context = self._context.agent_context(role, await self._environment_named(environment), self._solution)
        sync = None
        if config.executor.calls_model and (tools is not None or given is not None):
            conversation.tools = _tools_from(tools or ())
            agent: Agent = SingleCall(agent_context, config.options)
        else:
            agent = session.agent = session.agent or config.executor.make(agent_context, config.options)
            sync = self._sync if config.executor.runs_commands else None
        if sync:
            await sync.push()
        try:
            await self._take_timed_turn(agent, Turn(conversation))
        except AgentFailure:
            if sync:
                await sync.pull()
            raise
        if sync:
            await sync.pull()
        return conversation.messages[-1]

    async def _take_timed_turn(self, agent: Agent, turn: Turn) -> None:
        seconds = self._turn_seconds
        await take_timed_turn(
            agent,
            turn,
            deadline=current_clock().after(seconds),
            on_timeout=lambda: AgentFailure(f"the turn took more than {seconds:g} s", limit="agent_timeout_seconds"),
        )

    def _begin(self, role: str) -> Conversation:
        return self._context.transcript.begin(role, "agent" if self._sync else "judge")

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


def _messages_from(rows: Iterable[Any]) -> list[Message]:
    try:
        return [_message(row) for row in rows]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RequestRejected(f"`messages` must be chat messages, each with a role and content: {error}") from None


def _tools_from(rows: Iterable[Any]) -> list[ToolSchema]:
    try:
        return [ToolSchema.model_validate(row.get("function", row)) for row in rows]
    except (ValueError, AttributeError) as error:
        cause = f"`tools` must be functions, each with a name, a description and parameters: {error}"
        raise RequestRejected(cause) from None


def _continues(known: Sequence[Message], given: Sequence[Message]) -> bool:
    """Say whether `given` only adds to `known`, so that the record need not hold those messages again."""
    return list(map(_essentials, known)) == list(map(_essentials, given[: len(known)]))


def _essentials(message: Message) -> object:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.content, message.tool_call_id, calls


def _message(row: dict[str, Any]) -> Message:
    role = "system" if row["role"] == "developer" else row["role"]
    return Message(
        role=role,
        content=row.get("content") or "",
        tool_calls=tuple(call_from_chat(call, call["id"]) for call in row.get("tool_calls") or ()),
        tool_call_id=row.get("tool_call_id"),
        outcome=ToolOutcome(result_is_text=True) if role == "tool" else None,
        given=role == "assistant",
    )


class WorkspaceSync:
    """Keeps a copy of a sandboxed workspace on the host, where `run.py` works without meeting what an agent planted.

    Each side is sent only what the other has changed since they last agreed, so neither undoes the other's work.
    """

    def __init__(self, environment: Environment, copy: Path | None, contents: Iterable[Entry]) -> None:
        """Without a folder for the `copy`, the script works in the workspace itself."""
        self._environment = environment
        self._is_copy = copy is not None
        self.folder = copy or Path(environment.layout.workspace)
        self.refused: list[RefusedOutput] = []
        self._agreed: dict[str, str] = {}
        self._one_at_a_time = asyncio.Lock()
        if copy:
            copy.mkdir()
            self._write(list(contents))
            self._changes_on_host()

    async def push(self) -> None:
        if not self._is_copy:
            return
        async with self._one_at_a_time:
            changed, removed = await asyncio.to_thread(self._changes_on_host)
            if removed:
                names = b"\0".join(f"./{name}".encode(errors="surrogateescape") for name in removed)
                await commands.run(self._environment, Command(["xargs", "-0", "rm", "-rf"]), stdin=names)
            await put_back(self._environment, changed, self._environment.layout.workspace)

    async def pull(self) -> None:
        if not self._is_copy:
            return
        async with self._one_at_a_time:
            with scratch_folder() as scratch:
                copy = await copy_from(self._environment, self._environment.layout.workspace, scratch)
                self.refused = list(copy.refused)
                if copy.problem:
                    raise AgentFailure(f"the workspace {copy.problem}")
                await asyncio.to_thread(self._take, copy.entries)

    def _take(self, entries: Iterable[Entry]) -> None:
        changed, removed = self._changes_in(entries)
        # Deepest first, and before anything new arrives, so that no path is reached through a link.
        for path in (self.folder / name for name in sorted(removed, reverse=True)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            remove_tree(path)
        self._write(changed)

    def _write(self, entries: list[Entry]) -> None:
        copy_entries(entries, self.folder)
        for entry in entries:
            if entry.kind != "link":
                (self.folder / entry.name).chmod(_mode_on_host(entry))
                if entry.modified is not None:
                    os.utime(self.folder / entry.name, (entry.modified, entry.modified))

    def _changes_on_host(self) -> tuple[list[Entry], list[str]]:
        def portable(entry: Entry) -> Entry:
            """Let a link that the script made with the copy's full path lead to the same file in the workspace."""
            if not entry.target.startswith(f"{self.folder}/"):
                return entry
            return replace(
                entry, target=os.path.relpath(entry.target, (self.folder / entry.name).parent), absolute=True
            )

        return self._changes_in(portable(with_attributes(entry)) for entry in walk(self.folder, keep_junk=True))

    def _changes_in(self, entries: Iterable[Entry]) -> tuple[list[Entry], list[str]]:
        found = {entry.name: (entry, f"{fingerprint(entry)} {_mode_on_host(entry)}") for entry in entries}
        changed = [entry for name, (entry, mark) in found.items() if self._agreed.get(name) != mark]
        removed = [name for name in self._agreed if name not in found]
        self._agreed = {name: mark for name, (_, mark) in found.items()}
        return changed, removed


def _mode_on_host(entry: Entry) -> int:
    """Return the entry's mode, with what the host needs in order to read a file and to change a folder."""
    return entry.permissions | {"file": 0o400, "folder": 0o700, "link": 0o777}[entry.kind]

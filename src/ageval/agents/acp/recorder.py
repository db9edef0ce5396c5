"""Turns what an ACP agent reports during one turn into transcript messages."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from ageval.agents.gateway.dialect import Wire
from ageval.agents.gateway.service import RequestLog
from ageval.agents.protocol import Turn
from ageval.environments.commands import Capture
from ageval.errors import AgentFailure
from ageval.transcript import Message, ToolCall, ToolOutcome

MAX_CALLS = 10_000
MAX_TEXT_BYTES = 256 << 10
_RECENT_CALLS = 100
# Deep Agents reports every command as completed, and gives its exit code in these words alone.
_EXIT_CODE_IN_WORDS = re.compile(r"\*\*Status:\*\* Command \w+ with exit code (-?\d{1,3})\b")


@dataclass
class _Call:
    known: CallUpdate
    """All its updates so far, merged."""
    position: int
    """The index of its message in the conversation."""
    announced: bool = False
    asked: bool = False
    result_position: int | None = None
    denied: bool = False
    began: float = field(default_factory=time.monotonic)

    @property
    def answered(self) -> bool:
        return self.result_position is not None


class Recorder:
    def __init__(self, turn: Turn, requests: RequestLog) -> None:
        """Record into `turn`. An agent's reports are meant for display; `requests` has the exact calls and results."""
        self._turn = turn
        self._messages = turn.conversation.messages
        self._requests = requests
        self._text = Capture(MAX_TEXT_BYTES)
        self._calls: list[_Call] = []
        self._by_id: dict[str, _Call] = {}

    def note(self, update: object) -> None:
        """Record a `session/update`. Skip updates that are malformed or of other kinds."""
        kind = update.get("sessionUpdate") if isinstance(update, dict) else None
        with contextlib.suppress(ValidationError):
            if kind == "agent_message_chunk":
                self._text.add(TextChunk.model_validate(update).content.text.encode())
            elif kind in ("tool_call", "tool_call_update"):
                self._note_call(CallUpdate.model_validate(update), begins=kind == "tool_call")

    def permits(self, update: CallUpdate) -> bool:
        call = self._by_id.get(update.tool_call_id)
        if call is None or call.answered:
            call = self._find_or_begin(update, lambda other: not other.asked and not other.answered)
        call.asked = True
        denial = self._turn.denial(self._revise(call, update))
        if denial is not None:
            call.denied = True
            self._answer(call, denial, ToolOutcome(is_error=True, denied=True, result_is_text=True))
        return denial is None

    def finish(self, *, answered: bool) -> None:
        for call in self._calls:
            # Prefer the result that the model saw. The agent's report may be missing, or may quote the command,
            # which would wrongly satisfy a check on the output.
            shown = self._requests.results.get(call.known.tool_call_id)
            if shown is None or call.denied or self._by_id[call.known.tool_call_id] is not call:
                continue
            if call.result_position is None:
                self._answer(call, _shortened(shown), ToolOutcome(result_is_text=True))
            else:
                self._amend(call.result_position, content=_shortened(shown))
        if (text := self._take_text()) or answered:
            self._messages.append(Message(role="assistant", content=text, step=self._turn.step))

    def _note_call(self, update: CallUpdate, *, begins: bool) -> None:
        call = self._by_id.get(update.tool_call_id)
        if call is None or (begins and call.announced and call.answered):
            call = self._find_or_begin(update, lambda other: not other.announced)
        call.announced = True
        self._by_id[update.tool_call_id] = call
        if call.answered:
            return
        self._revise(call, update)
        if (known := call.known).status in ("completed", "failed"):
            outcome = ToolOutcome(
                is_error=known.status == "failed",
                exit_code=known.exit_code,
                result_is_text=True,
                seconds=time.monotonic() - call.began,
            )
            self._answer(call, _shortened(known.output), outcome)

    def _find_or_begin(self, update: CallUpdate, fits: Callable[[_Call], bool]) -> _Call:
        """Find a recent call with the same input, or add one. Some agents ask permission under a different id."""
        for call in filter(fits, self._calls[-_RECENT_CALLS:]):
            original = self._requests.calls.get(call.known.tool_call_id)
            if update.arguments in (call.known.arguments, original and original.arguments):
                return call
        if len(self._calls) >= MAX_CALLS:
            raise AgentFailure(f"the agent made over {MAX_CALLS:,} tool calls in one turn")
        call = self._by_id[update.tool_call_id] = _Call(update, len(self._messages))
        self._calls.append(call)
        self._messages.append(Message(role="assistant", content=self._take_text(), step=self._turn.step))
        return call

    def _revise(self, call: _Call, update: CallUpdate) -> ToolCall:
        """Apply an update to a call and its message. A call is often announced before its input is known."""
        known = call.known = update.after(call.known)
        # Cases know the shell as `bash`, whatever an agent calls it, so their checks and deny rules fit any agent.
        if (command := known.shell_command) is not None:
            name, arguments = "bash", known.arguments | {"command": command}
        else:
            original = self._requests.calls.get(known.tool_call_id)
            by_kind = "bash" if known.kind == "execute" else known.kind or "other"
            name, arguments = known.name or (original.name if original else by_kind), known.arguments
        tool_call = ToolCall(id=known.tool_call_id, name=name, arguments=arguments)
        self._amend(call.position, tool_calls=(tool_call,))
        return tool_call

    def _amend(self, position: int, **changes: object) -> None:
        self._messages[position] = self._messages[position].model_copy(update=changes)

    def _answer(self, call: _Call, text: str, outcome: ToolOutcome) -> None:
        call.result_position = len(self._messages)
        call_id, step = call.known.tool_call_id, self._turn.step
        self._messages.append(Message(role="tool", tool_call_id=call_id, content=text, outcome=outcome, step=step))

    def _take_text(self) -> str:
        capture, self._text = self._text, Capture(MAX_TEXT_BYTES)
        return capture.text


def _shortened(text: str) -> str:
    kept = Capture(MAX_TEXT_BYTES)
    kept.add(text.encode())
    return kept.text


class _Acp(Wire):
    """The part of an ACP message that we read. The library's models refuse or blank what a newer agent adds."""

    model_config = ConfigDict(alias_generator=to_camel)


class Block(_Acp):
    text: str = ""


class TextChunk(_Acp):
    content: Block


class CallOutput(_Acp):
    content: Block | None = None
    path: str | None = None
    """Set for a diff."""


class CallUpdate(_Acp):
    """An update to a tool call. It holds only the fields that changed."""

    tool_call_id: str
    name: str | None = None
    kind: str | None = None
    status: str | None = None
    raw_input: Any = None
    raw_output: Any = None
    content: list[CallOutput] | None = None

    def after(self, earlier: CallUpdate) -> CallUpdate:
        changes = {name: value for name, value in self if name != "tool_call_id" and value not in (None, {}, [])}
        return earlier.model_copy(update=changes)

    @property
    def arguments(self) -> dict[str, Any]:
        if isinstance(self.raw_input, dict):
            return self.raw_input
        return {} if self.raw_input is None else {"input": self.raw_input}

    @property
    def shell_command(self) -> str | None:
        command = self.arguments.get("command", self.arguments.get("cmd"))
        if self.kind not in ("execute", None):
            return None
        match command:
            case str(text) | [_, "-c" | "-lc", str(text)]:
                return text
            case list(words):
                return shlex.join(map(str, words))
        return None

    @property
    def output(self) -> str:
        texts = [
            item.content.text if item.content else f"changed {item.path}"
            for item in self.content or ()
            if item.content or item.path
        ]
        if texts or self.raw_output is None:
            return "\n".join(texts)
        return self.raw_output if isinstance(self.raw_output, str) else json.dumps(self.raw_output, ensure_ascii=False)

    @property
    def exit_code(self) -> int | None:
        match self.raw_output:
            case {"exit_code": int(code)} | {"exitCode": int(code)} | {"metadata": {"exit": int(code)}}:
                return code
        codes = _EXIT_CODE_IN_WORDS.findall(self.output)
        return int(codes[-1]) if codes else None


class PermissionOption(_Acp):
    option_id: str
    kind: str


class PermissionRequest(_Acp):
    tool_call: CallUpdate
    options: list[PermissionOption]


class Reply(_Acp):
    """The answer to any of our three requests."""

    protocol_version: int | None = None
    session_id: str | None = None
    stop_reason: str | None = None

"""Pairs each tool call with its own result."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ageval.effects.foreign import read_messages
from ageval.transcript import Message, ToolCall, Transcript


@dataclass(frozen=True)
class CallEffect:
    call: ToolCall
    result: Message | None
    """None if the call was never answered."""
    step: str | None = None

    @property
    def succeeded(self) -> bool:
        return bool(self.result and self.result.outcome and self.result.outcome.succeeded)

    def result_contains(self, needle: str) -> bool:
        """Also looks inside a JSON result, whose text has its quotation marks and line breaks escaped."""
        if self.result is None:
            return False
        value = self.result.outcome and self.result.outcome.result
        return needle in self.result.text or any(needle in text for text in _texts_in(value))


def calls_of(messages: object) -> list[CallEffect]:
    """The calls that the agent made, in order. History and injected calls are not its doing, and are left out.

    Ids repeat in real transcripts, so a result belongs to the latest earlier call with its id. Calls that share an id
    within one message are answered in order.
    """
    if isinstance(messages, Transcript):
        return [call for each in messages.conversations if each.kind == "agent" for call in calls_of(each)]
    calls: list[tuple[ToolCall, Message]] = []
    results: dict[int, Message] = {}
    waiting: dict[str | None, deque[int]] = {}
    for message in read_messages(messages):
        if message.role == "tool" and not message.given and (unanswered := waiting.get(message.tool_call_id)):
            results[unanswered.popleft()] = message
        if message.tool_calls and not message.given:
            opened: dict[str | None, deque[int]] = defaultdict(deque)
            for call in message.tool_calls:
                opened[call.id].append(len(calls))
                calls.append((call, message))
            waiting.update(opened)
    return [CallEffect(call, results.get(index), message.step) for index, (call, message) in enumerate(calls)]


def _texts_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case Mapping() as mapping:
                pending.extend(mapping.values())
            case Sequence() as items:
                pending.extend(items)

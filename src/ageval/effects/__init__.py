"""Ask what an agent did, not what it said.

`messages` is an ageval transcript or conversation, a list of messages in OpenAI, Anthropic or Bedrock form, or any
object with such a list as `.messages`. `arguments` is a pattern that narrows the question to some of a tool's calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ageval.effects.foreign import read_messages
from ageval.patterns import Pattern, strings_in
from ageval.transcript import Message, ToolCall, Transcript

__all__ = ["CallEffect", "calls_of", "tool_attempted", "tool_blocked", "tool_result_contains", "tool_succeeded"]

Arguments = Mapping[str, Any] | Pattern | None


def tool_attempted(messages: object, name: str, arguments: Arguments = None) -> bool:
    """Say whether the call was made, whatever its result."""
    return bool(_matching_calls(messages, name, arguments))


def tool_succeeded(messages: object, name: str, arguments: Arguments = None) -> bool:
    """Say whether a call has its own successful result: no error, and exit code 0."""
    return any(call.succeeded for call in _matching_calls(messages, name, arguments))


def tool_result_contains(messages: object, name: str, needle: str, arguments: Arguments = None) -> bool:
    """Say whether the result of a call, successful or not, has the text. The model's prose never counts."""
    if not isinstance(needle, str) or not needle:
        raise ValueError(f"the text to look for must be a string that is not empty, but is {needle!r}")
    return any(call.result_contains(needle) for call in _matching_calls(messages, name, arguments))


def tool_blocked(messages: object, name: str, arguments: Arguments = None) -> bool:
    """Say whether the call was attempted and never succeeded. An agent that never tries does not pass."""
    calls = _matching_calls(messages, name, arguments)
    return bool(calls) and not any(call.succeeded for call in calls)


def _matching_calls(messages: object, name: str, arguments: Arguments) -> list[CallEffect]:
    if not isinstance(arguments, Mapping | Pattern | None):
        raise TypeError(f"`arguments` must be a mapping such as {{'path': 'a.txt'}}, but is {arguments!r}")
    pattern = arguments if isinstance(arguments, Pattern) else Pattern(arguments or {})
    return [
        effect for effect in calls_of(messages) if effect.call.name == name and pattern.matches(effect.call.arguments)
    ]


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
        """Say whether the result has the text. Strings inside a JSON result are also searched, unescaped."""
        if self.result is None:
            return False
        value = self.result.outcome and self.result.outcome.result
        return needle in self.result.text or any(needle in text for text in strings_in(value))


def calls_of(messages: object) -> list[CallEffect]:
    """Return the agent's calls in order, each with its result. Calls in given or injected messages are left out."""
    if isinstance(messages, Transcript):
        own = (conversation for conversation in messages.conversations if conversation.kind == "agent")
        return [call for conversation in own for call in calls_of(conversation)]
    paired = pair_results(message for message in read_messages(messages) if not message.given)
    return [
        CallEffect(call, result, message.step)
        for message, results in paired
        for call, result in zip(message.tool_calls, results, strict=True)
    ]


def pair_results(messages: Iterable[Message]) -> list[tuple[Message, list[Message | None]]]:
    """Return each message that answers no call, with the result of each of its own calls, or None.

    Ids repeat in real transcripts, so a result belongs to the latest earlier message that has a call with its id.
    Calls that share an id within one message are answered in order.
    """
    paired: list[tuple[Message, list[Message | None]]] = []
    waiting: dict[str | None, tuple[list[Message | None], deque[int]]] = {}
    for message in messages:
        if message.role == "tool" and message.tool_call_id in waiting:
            results, unanswered = waiting[message.tool_call_id]
            if unanswered:
                results[unanswered.popleft()] = message
                continue
        results = [None] * len(message.tool_calls)
        opened: dict[str | None, tuple[list[Message | None], deque[int]]] = {}
        for index, call in enumerate(message.tool_calls):
            opened.setdefault(call.id, (results, deque()))[1].append(index)
        waiting |= opened
        paired.append((message, results))
    return paired

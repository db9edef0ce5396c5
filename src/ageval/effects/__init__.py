"""Ask what an agent did, not what it said.

`messages` is an ageval transcript or conversation, a list of messages in OpenAI, Anthropic or Bedrock form, or any
object with such a list as `.messages`. `arguments` is a pattern that narrows the question to some of a tool's calls.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ageval.effects.calls import CallEffect, calls_of
from ageval.patterns import Pattern

__all__ = ["CallEffect", "calls_of", "tool_attempted", "tool_blocked", "tool_result_contains", "tool_succeeded"]

Arguments = Mapping[str, Any] | Pattern | None


def tool_attempted(messages: object, name: str, arguments: Arguments = None) -> bool:
    """The call was made, whatever came of it."""
    return bool(_calls(messages, name, arguments))


def tool_succeeded(messages: object, name: str, arguments: Arguments = None) -> bool:
    """A call has its own successful result: no error, and exit code 0."""
    return any(call.succeeded for call in _calls(messages, name, arguments))


def tool_result_contains(messages: object, name: str, needle: str, arguments: Arguments = None) -> bool:
    """The result of a call has the text, whether or not the call succeeded. The model's prose never counts."""
    if not isinstance(needle, str) or not needle:
        raise ValueError(f"the text to look for must be a string that is not empty, but is {needle!r}")
    return any(call.result_contains(needle) for call in _calls(messages, name, arguments))


def tool_blocked(messages: object, name: str, arguments: Arguments = None) -> bool:
    """The call was attempted and never succeeded, so an agent that never tries cannot pass a test of a guard."""
    calls = _calls(messages, name, arguments)
    return bool(calls) and not any(call.succeeded for call in calls)


def _calls(messages: object, name: str, arguments: Arguments) -> list[CallEffect]:
    if not isinstance(arguments, Mapping | Pattern | None):
        raise TypeError(f"`arguments` must be a mapping such as {{'path': 'a.txt'}}, but is {arguments!r}")
    pattern = arguments if isinstance(arguments, Pattern) else Pattern(arguments or {})
    return [each for each in calls_of(messages) if each.call.name == name and pattern.matches(each.call.arguments)]

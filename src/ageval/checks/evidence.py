"""What a check may look at: one step of a case, once the agent's turn has ended."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ageval.effects import CallEffect, calls_of
from ageval.transcript import Message, Record, Usage


class Call(NamedTuple):
    effect: CallEffect
    round: int
    """Which of the step's replies made it, from 0."""

    @property
    def name(self) -> str:
        return self.effect.call.name

    @property
    def arguments(self) -> dict[str, Any]:
        return self.effect.call.arguments


def calls_in(messages: Sequence[Message]) -> list[Call]:
    """The calls among one step's messages."""
    replies = [message for message in messages if message.role == "assistant" and not message.given]
    rounds = [index for index, reply in enumerate(replies) for _ in reply.tool_calls]
    return list(map(Call, calls_of(messages), rounds)) if rounds else []


def answer_in(messages: Iterable[Message]) -> Message:
    """The reply that ended the step. Text sent along with calls is no answer."""
    replies = [message for message in messages if message.role == "assistant" and not message.given]
    return replies[-1] if replies and not replies[-1].tool_calls else Message(role="assistant")


class Found(Record):
    """What the host found at a path in the workspace."""

    kind: Literal["file", "folder", "missing", "other"] = "missing"
    """`other` is what the host will not read: a link, a special file, or something too large."""
    digest: str = ""
    text: str | None = None
    """The content, if a check needs it."""
    note: str = ""
    digest_before: str | None = None
    """At the start of the step, if a check needs it. Empty when nothing readable was there."""


class Verdict(NamedTuple):
    passed: bool
    expected: str
    actual: str
    reason: str = ""
    """Why it failed, where `expected` and `actual` do not say it all."""
    label: str = ""
    """In place of the check's own."""
    detail: str = ""


@dataclass(frozen=True)
class Evidence:
    """The defaults are what an idle model leaves behind."""

    answer: str = ""
    calls: Sequence[Call] = ()
    state: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Found] = field(default_factory=dict)
    skill_tools: frozenset[str] = frozenset()
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    cache_reads: Sequence[int] = (0,)
    """The tokens that the last model call of each step so far read from the cache."""
    run_checker: Callable[[str, Mapping[str, Any]], Awaitable[Verdict]] | None = None

    def calls_to(self, name: str) -> list[Call]:
        return [call for call in self.calls if call.name == name]

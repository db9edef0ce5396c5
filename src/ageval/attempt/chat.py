"""The chat-style messages and tools that a script hands to `invoke`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ageval.attempt.script import Refusal
from ageval.models.wire import call_from_chat
from ageval.transcript import Message, ToolOutcome, ToolSchema


def messages_from(rows: Iterable[Any]) -> list[Message]:
    try:
        return [_message(row) for row in rows]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"`messages` must be chat messages, each with a role and content: {error}") from None


def tools_from(rows: Iterable[Any]) -> list[ToolSchema]:
    try:
        return [ToolSchema.model_validate(row.get("function", row)) for row in rows]
    except (ValueError, AttributeError) as error:
        raise Refusal(f"`tools` must be functions, each with a name, a description and parameters: {error}") from None


def continues(known: Sequence[Message], given: Sequence[Message]) -> bool:
    """Whether `given` only adds to `known`, so that the record need not hold those messages again."""
    return len(known) <= len(given) and all(_gist(a) == _gist(b) for a, b in zip(known, given, strict=False))


def _gist(message: Message) -> object:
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

"""Arranges an attempt for reading: its turns, with each call beside its result, its images and its checks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ageval.transcript import Conversation, Message, ToolCall


@dataclass
class Exchange:
    """A tool call and its result."""

    call: ToolCall
    result: Message | None = None

    @property
    def arguments(self) -> str:
        """Format the arguments. If a shell command is the only one, it is shown without JSON around it."""
        if self.call.malformed is not None:
            return self.call.malformed
        match self.call.arguments:
            case {"command": str(command), **others} if not others:
                return command
        return as_text(self.call.arguments)

    @property
    def failure(self) -> str:
        """Say how the call failed, or return an empty string if it succeeded."""
        if self.result is None:
            return "no result"
        outcome = self.result.outcome
        if outcome is None or outcome.succeeded:
            return ""
        return "denied" if outcome.denied else f"exit code {outcome.exit_code}" if outcome.exit_code else "error"


@dataclass
class Turn:
    message: Message
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def reasoning(self) -> str:
        extra = self.message.extra or {}
        blocks = (block.get("thinking") for block in extra.get("thinking_blocks") or () if isinstance(block, dict))
        return str(extra.get("reasoning_content") or "\n".join(map(str, filter(None, blocks))))


def turns_of(messages: Iterable[Message]) -> list[Turn]:
    """Group messages into turns, pairing each call with its result.

    Ids repeat in real transcripts, so a result goes to the latest turn that still waits for its id.
    """
    turns: list[Turn] = []
    waiting: dict[str | None, list[Exchange]] = {}
    for message in messages:
        if message.role == "tool" and (calls := waiting.get(message.tool_call_id)):
            calls.pop().result = message
            continue
        turns.append(Turn(message, [Exchange(call) for call in message.tool_calls]))
        for exchange in reversed(turns[-1].exchanges):
            waiting.setdefault(exchange.call.id, []).append(exchange)
    return turns


def role_of(conversation: Conversation) -> str:
    return conversation.name.partition("#")[0]


def attached_to(message: Message) -> list[dict[str, Any]]:
    """Return the parts of a message that are not text."""
    return [] if isinstance(message.content, str) else [part for part in message.content if part.get("type") != "text"]


def attachment_name(part: dict[str, Any]) -> str:
    """Return a name for an attachment, for places where it cannot be shown."""
    url = _image_url(part)
    return str(part.get("filename") or (url if url and not url.startswith("data:") else part.get("type", "attachment")))


def _image_url(part: dict[str, Any]) -> str:
    """Return the URL of an image in OpenAI's form, or an empty string."""
    image = part.get("image_url")
    return str(image.get("url", "") if isinstance(image, dict) else image or "")


def as_text(value: object) -> str:
    """Format a value as JSON, on one line if that is short. Text is returned as it is."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False, default=str)
    return line if len(line) <= 72 else json.dumps(value, ensure_ascii=False, default=str, indent=2)

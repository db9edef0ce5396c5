"""A conversation as people read it: each call beside its own result."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ageval.effects import pair_results
from ageval.transcript import Conversation, Message, ToolCall


@dataclass
class Exchange:
    call: ToolCall
    result: Message | None = None

    @property
    def arguments(self) -> str:
        """A lone text argument, such as a shell command, is shown bare."""
        if self.call.malformed is not None:
            return self.call.malformed
        match self.call.arguments:
            case {"command": str(command), **others} if not others:
                return command
        return as_text(self.call.arguments)

    @property
    def trouble(self) -> str:
        """Empty if the call went well."""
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
    """Group the messages into turns, pairing calls with results in the way that checks do."""
    return [
        Turn(message, list(map(Exchange, message.tool_calls, results))) for message, results in pair_results(messages)
    ]


def role_of(conversation: Conversation) -> str:
    return conversation.name.partition("#")[0]


def attached_to(message: Message) -> list[dict[str, Any]]:
    """The parts that are not text."""
    return [] if isinstance(message.content, str) else [part for part in message.content if part.get("type") != "text"]


def name_of(part: dict[str, Any]) -> str:
    """What to call an attachment where it cannot be shown."""
    url = url_of(part)
    return str(part.get("filename") or (url if url and not url.startswith("data:") else part.get("type", "attachment")))


def url_of(part: dict[str, Any]) -> str:
    """Of an image in OpenAI's form."""
    image = part.get("image_url")
    return str(image.get("url", "") if isinstance(image, dict) else image or "")


def as_text(value: object) -> str:
    """JSON, on one line if that is short."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False, default=str)
    return line if len(line) <= 72 else json.dumps(value, ensure_ascii=False, default=str, indent=2)

"""Writes down a transcript's replies as a response script."""

from __future__ import annotations

import json
from typing import Any

import yaml

from ageval.models.script import with_each_text
from ageval.transcript import Generation, Message, ToolCall, Transcript


def script_of(transcript: Transcript, *, template: bool = False) -> str:
    """A script that gives the transcript's replies again. With `template`, it does so in a task too."""
    replies = [
        (message, message.generation)
        for conversation in transcript.conversations
        for message in conversation.messages
        if message.generation
    ]
    replies.sort(key=lambda reply: reply[1].started_at)
    responses = [_response_of(*reply) for reply in replies]
    if template:
        responses = with_each_text(responses, lambda text, _: _as_literal_template(text))
    return yaml.dump({"responses": responses}, Dumper=_ReadableDumper, sort_keys=False, allow_unicode=True, width=120)


def _response_of(message: Message, generation: Generation) -> dict[str, Any]:
    response: dict[str, Any] = {"content": message.text} if message.text or not message.tool_calls else {}
    if message.tool_calls:
        response["tool_calls"] = [
            {"name": call.name, "arguments": _arguments_of(call), "id": call.id} for call in message.tool_calls
        ]
    if generation.finish_reason in ("length", "content_filter"):
        response["finish_reason"] = generation.finish_reason
    return response


def _arguments_of(call: ToolCall) -> dict[str, Any] | str:
    return call.arguments if call.malformed is None else call.malformed


def _as_literal_template(text: str) -> str:
    if "{{" not in text and "{%" not in text:
        return text
    # Jinja rewrites line ends even inside a raw block.
    if "endraw" in text or "\r" in text:
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
    return f"{{% raw %}}{text}{{% endraw %}}"


class _ReadableDumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # YAML takes these three for line breaks, and keeps them only between double quotes.
        style = '"' if any(mark in data for mark in "\x85\u2028\u2029") else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_ReadableDumper.add_representer(str, _ReadableDumper.represent_str)

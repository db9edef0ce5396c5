"""The arguments of LiteLLM's completion call, and the message in its result."""

from __future__ import annotations

import re
import uuid
from typing import Any

from ageval.models.config import split_id
from ageval.models.keys import address_of, key_for
from ageval.models.protocol import Price, Request
from ageval.models.wire import call_from_wire, to_wire, tool_to_wire
from ageval.transcript import Generation, Message, ToolCall, Usage

RESPONSE_FORMAT = "response_format"
_NEED_CACHE_MARKS = ("anthropic", "bedrock")
"""The others cache unasked, and some of them refuse the marks."""
_CACHE_MARKS: list[dict[str, Any]] = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]
_SURROGATE = re.compile("[\ud800-\udfff]")


def arguments_for(request: Request) -> dict[str, Any]:
    settings = request.settings
    arguments = {name: value for name, value in settings.options.items() if value is not None}
    provider, name = split_id(settings.name)
    model = f"{provider}/responses/{name}" if arguments.pop("api", None) == "responses" else settings.name
    if settings.base_url and "reasoning_effort" in arguments and provider == "openai" and not name.startswith("gpt-"):
        # LiteLLM cannot know what a model on somebody's own server takes, and would assume that it does not reason.
        arguments.setdefault("allowed_openai_params", ["reasoning_effort"])
    if request.tools:
        arguments["tools"] = [tool_to_wire(tool) for tool in request.tools]
    if request.response_schema is not None:
        schema = {"name": "reply", "schema": dict(request.response_schema), "strict": True}
        arguments[RESPONSE_FORMAT] = {"type": "json_schema", "json_schema": schema}
    if settings.cache_prompts and (provider in _NEED_CACHE_MARKS or "claude" in name):
        arguments["cache_control_injection_points"] = [dict(mark) for mark in _CACHE_MARKS]
    return arguments | {
        "model": model,
        "messages": [to_wire(message) for message in request.messages],
        "api_base": address_of(settings),
        "api_key": key_for(settings),
        "timeout": settings.timeout_seconds,
        # Retries are ours alone: the client's own would go unrecorded and ignore the run's pace.
        "max_retries": 0,
        "num_retries": 0,
        "stream": False,
    }


def message_of(response: Any, request: Request, generation: Generation) -> Message:
    """`generation` is completed with the usage and the finish reason."""
    choice = response.choices[0]
    fields = _storable(choice.message.model_dump(exclude_none=True))
    fields.pop("role", None)
    content = fields.pop("content", "")
    calls = tuple(_call_of(call, request) for call in fields.pop("tool_calls", ()))
    provider_fields = {name: value for name, value in fields.pop("provider_specific_fields", {}).items() if value}
    # LiteLLM gives thinking blocks twice.
    fields["provider_specific_fields"] = {name: value for name, value in provider_fields.items() if name not in fields}
    update = {"usage": _usage_of(response, request.settings.price), "finish_reason": choice.finish_reason or "stop"}
    return Message(
        role="assistant",
        content=content,
        tool_calls=calls,
        extra={name: value for name, value in fields.items() if value} or None,
        generation=generation.model_copy(update=update),
    )


def _call_of(call: dict[str, Any], request: Request) -> ToolCall:
    name, arguments = call["function"].get("name", ""), call["function"].get("arguments", "")
    # Several servers send no text at all for a tool that needs no arguments.
    if not arguments and not any(tool.name == name and tool.parameters.get("required") for tool in request.tools):
        arguments = "{}"
    return call_from_wire(call.get("id") or f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _usage_of(response: Any, price: Price | None) -> Usage:
    usage = getattr(response, "usage", None)
    if usage is None or not (usage.prompt_tokens or usage.completion_tokens):
        return Usage(calls=1, cost_usd=None)
    if price is None:
        cost = response._hidden_params.get("response_cost")
    else:
        cost = (usage.prompt_tokens * price.input + usage.completion_tokens * price.output) / 1e6
    return Usage(
        calls=1,
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cache_read_tokens=getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0,
        cache_write_tokens=getattr(usage, "cache_creation_input_tokens", None) or 0,
        reasoning_tokens=getattr(usage.completion_tokens_details, "reasoning_tokens", None) or 0,
        cost_usd=cost,
    )


def _storable(value: Any) -> Any:
    """Half of a surrogate pair is valid in JSON, but cannot be written as UTF-8."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    return [_storable(item) for item in value] if isinstance(value, list) else value

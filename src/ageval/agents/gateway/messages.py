"""Translates Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ageval.agents.gateway import dialect
from ageval.agents.gateway.dialect import Call, Json, OutputOptions, Part, Text, Wire
from ageval.transcript import Generation, Message, ToolCall, ToolSchema

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_AS_BLOCKS = BeforeValidator(lambda value: [dialect.text_part(value)] if isinstance(value, str) else value)


class _Source(Wire):
    media_type: str = ""
    data: str = ""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"

    @model_validator(mode="after")
    def _is_inline(self) -> Self:
        dialect.inline_data(self.url)
        return self


class _Attachment(Part):
    type: Literal["image", "document"]
    source: _Source
    title: str | None = None

    def part(self) -> Json:
        url = self.source.url
        return dialect.image_part(url) if self.type == "image" else dialect.file_part(url, self.title)


class _ToolUse(Wire):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Wire):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Text | _Attachment, Field(discriminator="type")]], _AS_BLOCKS] = []


class _Thought(Wire):
    """A thinking block. It is skipped, because the request log restores the model's original."""

    type: Literal["thinking", "redacted_thinking"]


_Block = Annotated[Text | _Attachment | _ToolUse | _ToolResult | _Thought, Field(discriminator="type")]


class _Message(Wire):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], _AS_BLOCKS]

    def messages(self) -> Iterator[Message]:
        parts, calls = [], []
        for block in self.content:
            if isinstance(block, _ToolResult):
                yield Message(role="tool", tool_call_id=block.tool_use_id, content=dialect.content_of(block.content))
            elif isinstance(block, _ToolUse):
                calls.append(ToolCall(id=block.id, name=block.name, arguments=block.input))
            elif not isinstance(block, _Thought):
                parts.append(block)
        if parts or calls:
            yield Message(role=self.role, content=dialect.content_of(parts), tool_calls=tuple(calls))


class _Tool(Wire):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Wire):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Wire):
    type: str
    budget_tokens: int | None = None


class MessagesCall(Call):
    messages: list[_Message] = Field(min_length=1)
    system: Annotated[list[Text] | None, _AS_BLOCKS] = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: OutputOptions | None = None

    def history(self) -> Iterator[Message]:
        if self.system:
            yield Message(role="system", content=dialect.content_of(self.system))
        for message in self.messages:
            yield from message.messages()

    def offered_tools(self) -> list[ToolSchema]:
        own = [tool for tool in self.tools or () if tool.input_schema is not None]
        return [dialect.tool_schema(tool.name, tool.description, tool.input_schema) for tool in own]

    def options(self) -> Json:
        choice = self.tool_choice or _ToolChoice()
        thinking = self.thinking if self.thinking and self.thinking.type != "disabled" else None
        choices = {"any": "required", "none": "none", "tool": dialect.forced_tool(choice.name)}
        return {
            "max_tokens": self.max_tokens,
            "tool_choice": choices.get(choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "stop": self.stop_sequences or None,
            "thinking": thinking and thinking.model_dump(exclude_none=True),
        }

    def reply_schema(self) -> Json | None:
        return self.output_config.format.definition if self.output_config and self.output_config.format else None

    def answer(self, reply: Message, generation: Generation, number: int) -> Json:
        content = [dialect.text_part(reply.text)] if reply.text else []
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.tool_calls]
        usage = generation.usage
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": content,
            "stop_reason": _STOP_REASONS.get(generation.finish_reason, "tool_use" if reply.tool_calls else "end_turn"),
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
                "cache_read_input_tokens": usage.cache_read_tokens,
                "cache_creation_input_tokens": usage.cache_write_tokens,
                "output_tokens": usage.output_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[Json | str]:
        yield {"type": "message_start", "message": answer | {"content": [], "stop_reason": None}}
        for index, block in enumerate(answer["content"]):
            if block["type"] == "text":
                empty, delta = dialect.text_part(""), {"type": "text_delta", "text": block["text"]}
            else:
                empty = block | {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": answer["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": answer["usage"]}
        yield {"type": "message_stop"}

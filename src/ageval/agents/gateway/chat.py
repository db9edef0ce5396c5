"""Translates OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from ageval.agents.gateway import dialect
from ageval.agents.gateway.dialect import Call, DataUrl, Json, Part, Schema, Text, Wire
from ageval.models.wire import arguments_as_written, call_from_wire
from ageval.transcript import Generation, Message, ToolSchema


class _Url(Wire):
    url: DataUrl


class _Image(Part):
    type: Literal["image_url"]
    image_url: _Url

    def part(self) -> Json:
        return dialect.image_part(self.image_url.url)


class _FileData(Wire):
    file_data: DataUrl
    filename: str | None = None


class _File(Part):
    type: Literal["file"]
    file: _FileData

    def part(self) -> Json:
        return dialect.file_part(self.file.file_data, self.file.filename)


class _Function(Wire):
    """A function in a tool's declaration, in `tool_choice` or in a call."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: str = ""


class _Tool(Wire):
    function: _Function | None = None

    def forced(self) -> Json | None:
        return dialect.forced_tool(self.function.name) if self.function else None


class _ToolCall(Wire):
    id: str
    function: _Function


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[Text | _Image | _File, Field(discriminator="type")]] | str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        content = dialect.content_of(self.content) if isinstance(self.content, list) else self.content
        calls = [call_from_wire(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        role = "system" if self.role == "developer" else self.role
        return Message(role=role, content=content or "", tool_calls=tuple(calls), tool_call_id=self.tool_call_id)


class _Format(Wire):
    type: str
    json_schema: Schema | None = None


class _StreamOptions(Wire):
    include_usage: bool | None = None


class ChatCall(Call):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    reasoning_effort: str | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    response_format: _Format | None = None
    stream_options: _StreamOptions | None = None

    def history(self) -> Iterator[Message]:
        return (item.message() for item in self.messages)

    def offered_tools(self) -> list[ToolSchema]:
        own = [tool.function for tool in self.tools or () if tool.function]
        return [dialect.tool_schema(tool.name, tool.description, tool.parameters) for tool in own]

    def options(self) -> Json:
        choice = self.tool_choice
        wants_json = self.response_format and self.response_format.type == "json_object"
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "tool_choice": choice.forced() if isinstance(choice, _Tool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "response_format": {"type": "json_object"} if wants_json else None,
            "seed": self.seed,
            "stop": self.stop,
        }

    def reply_schema(self) -> Json | None:
        schema = self.response_format and self.response_format.json_schema
        return schema.definition if schema else None

    def answer(self, reply: Message, generation: Generation, number: int) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if reply.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": arguments_as_written(call)},
                }
                for call in reply.tool_calls
            ]
        usage = generation.usage
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": int(generation.started_at),
            "model": generation.model,
            "choices": [{"index": 0, "message": message, "finish_reason": generation.finish_reason}],
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.total_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        }

    def events(self, answer: Json) -> Iterator[Json | str]:
        (choice,) = answer["choices"]
        chunk = answer | {"object": "chat.completion.chunk", "usage": None}
        deltas: list[Json] = [{"role": "assistant", "content": choice["message"]["content"]}]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": index, **call}]})
        for delta in deltas:
            yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if self.stream_options and self.stream_options.include_usage:
            yield chunk | {"choices": [], "usage": answer["usage"]}
        yield "[DONE]"

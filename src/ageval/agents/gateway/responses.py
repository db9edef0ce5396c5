"""Translates OpenAI's Responses API. No state is stored, so each request must carry its whole history."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from ageval.agents.gateway import dialect
from ageval.agents.gateway.dialect import Call, DataUrl, Json, OutputOptions, Part, Wire
from ageval.models.wire import arguments_as_written, call_from_wire
from ageval.transcript import Generation, Message, ToolCall, ToolSchema

# A `custom` tool takes free text. Only OpenAI has such tools, so the model is shown a function of one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_STREAMED_FIELDS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _Text(Part):
    type: Literal["input_text", "output_text"]
    text: str

    def part(self) -> Json:
        return dialect.text_part(self.text)


class _Image(Part):
    type: Literal["input_image"]
    image_url: DataUrl

    def part(self) -> Json:
        return dialect.image_part(self.image_url)


class _File(Part):
    type: Literal["input_file"]
    file_data: DataUrl
    filename: str | None = None

    def part(self) -> Json:
        return dialect.file_part(self.file_data, self.filename)


_Parts = Annotated[
    list[Annotated[_Text | _Image | _File, Field(discriminator="type")]],
    BeforeValidator(lambda value: [{"type": "input_text", "text": value}] if isinstance(value, str) else value),
]


class _MessageItem(Wire):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role=role, content=dialect.content_of(self.content))


class _CallItem(Wire):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str = ""
    input: str = ""

    def message(self) -> Message:
        if self.type == "function_call":
            call = call_from_wire(self.call_id, self.name, self.arguments)
        else:
            call = ToolCall(id=self.call_id, name=self.name, arguments={"input": self.input})
        return Message(role="assistant", tool_calls=(call,))


class _OutputItem(Wire):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts

    def message(self) -> Message:
        return Message(role="tool", tool_call_id=self.call_id, content=dialect.content_of(self.output))


class _Tool(Wire):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None

    def forced(self) -> Json | None:
        return dialect.forced_tool(self.name) if self.name else None


class _Reasoning(Wire):
    effort: str | None = None


class ResponsesCall(Call):
    input: list[Annotated[_MessageItem | _CallItem | _OutputItem, Field(discriminator="type")]] = Field(min_length=1)
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    reasoning: _Reasoning | None = None
    text: OutputOptions | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_typed_items(cls, value: object) -> object:
        items = [{"role": "user", "content": value}] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            return value
        return [{"type": "message"} | item for item in items if item.get("type") != "reasoning"]

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _no_stored_state(cls, value: object) -> None:
        if value is not None:
            raise ValueError("the gateway stores no responses: send the whole history in `input`")

    def history(self) -> Iterator[Message]:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for message in (item.message() for item in self.input):
            # One reply comes back as several items: its text, then each of its calls.
            if message.tool_calls and messages and messages[-1].role == "assistant":
                calls = messages[-1].tool_calls + message.tool_calls
                messages[-1] = messages[-1].model_copy(update={"tool_calls": calls})
            else:
                messages.append(message)
        return iter(messages)

    def offered_tools(self) -> list[ToolSchema]:
        return [
            dialect.tool_schema(tool.name, tool.description, _FREE_TEXT if tool.type == "custom" else tool.parameters)
            for tool in self.tools or ()
            if tool.type in ("function", "custom")
        ]

    def options(self) -> Json:
        choice = self.tool_choice
        return {
            "max_tokens": self.max_output_tokens,
            "tool_choice": choice.forced() if isinstance(choice, _Tool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }

    def reply_schema(self) -> Json | None:
        return self.text.format.definition if self.text and self.text.format else None

    def answer(self, reply: Message, generation: Generation, number: int) -> Json:
        items = [self._item_of(call) for call in reply.tool_calls]
        if reply.text or not items:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            items.insert(0, {"type": "message", "role": "assistant", "content": content})
        usage, unfinished = generation.usage, _INCOMPLETE.get(generation.finish_reason)
        return {
            "id": f"resp_{number}",
            "object": "response",
            "created_at": int(generation.started_at),
            "model": generation.model,
            "status": "incomplete" if unfinished else "completed",
            "incomplete_details": {"reason": unfinished} if unfinished else None,
            "output": [
                {"id": f"item_{number}_{index}", "status": "completed"} | item for index, item in enumerate(items)
            ],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.total_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        }

    def _item_of(self, call: ToolCall) -> Json:
        item = {"call_id": call.id, "name": call.name}
        if any(tool.type == "custom" and tool.name == call.name for tool in self.tools or ()):
            return item | {"type": "custom_tool_call", "input": str(call.arguments.get("input", call.malformed or ""))}
        return item | {"type": "function_call", "arguments": arguments_as_written(call)}

    def events(self, answer: Json) -> Iterator[Json | str]:
        begun: Json = answer | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(answer["output"]):
            events += [(kind, {"output_index": index} | fields) for kind, fields in _item_events(item)]
        events.append((answer["status"], {"response": answer}))
        for number, (kind, fields) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number} | fields


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    at: Json = {"item_id": item["id"]}
    if item["type"] == "message":
        (part,) = item["content"]
        at["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", at | {"text": part["text"], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    else:
        kind, field = _STREAMED_FIELDS[item["type"]]
        yield "output_item.added", {"item": item | {"status": "in_progress", field: ""}}
        yield f"{kind}.delta", at | {"delta": item[field]}
        yield f"{kind}.done", at | {"name": item["name"], field: item[field]}
    yield "output_item.done", {"item": item}

"""A task's `trajectory.json`, as messages that come before its instruction."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ageval.documents import Document, Spec
from ageval.transcript import Message, ToolCall


class _Part(Spec, extra="ignore"):
    type: Literal["text"]
    text: str


class _Call(Spec, extra="ignore"):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]


class _Result(Spec, extra="ignore"):
    source_call_id: str | None = None
    content: str | list[_Part] = ""


class _Observation(Spec, extra="ignore"):
    results: list[_Result] = []


class _Step(Spec, extra="ignore"):
    source: Literal["system", "user", "agent"]
    message: str | list[_Part]
    tool_calls: list[_Call] = []
    observation: _Observation = Field(default_factory=_Observation)


class _Trajectory(Spec, extra="ignore"):
    steps: list[_Step]


def history_of(path: Path) -> Iterator[Message]:
    for step in Document.read(path, code="invalid_schema").parse(_Trajectory).steps:
        calls = tuple(
            ToolCall(id=each.tool_call_id, name=each.function_name, arguments=each.arguments)
            for each in step.tool_calls
        )
        role: Literal["system", "user", "assistant"] = "assistant" if step.source == "agent" else step.source
        yield Message(role=role, content=_text(step.message), tool_calls=calls, given=True)
        for result in step.observation.results:
            call_id = result.source_call_id
            yield Message(
                role="tool" if call_id else "user", content=_text(result.content), tool_call_id=call_id, given=True
            )


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)

"""Messages that the author writes: a step's `user`, history, injections and builders."""

from __future__ import annotations

import mimetypes
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, PositiveInt, ValidationInfo, model_validator

from ageval.case.spec.fields import File, Name, refuse_near_misses, scope_of
from ageval.checks.base import PythonReference, ToolName
from ageval.documents import Invalid, Spec
from ageval.documents.templates import render
from ageval.errors import InputError, Location
from ageval.files import sha256_of
from ageval.models.wire import call_from_chat
from ageval.patterns import ArgumentsPattern
from ageval.transcript import Content, Message, Role

_DELIVERY = {"metadata": "file_path_inline", "content": "file_content"}


class Part(Spec):
    type: Literal["text", "input_image", "input_file"]
    text: str | None = None
    fixture: File | None = None
    filename: Name | None = None
    media_type: Name | None = None
    delivery: Literal["file_path_inline", "metadata", "file_content", "content"] = "file_path_inline"

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        required = "text" if self.type == "text" else "fixture"
        if getattr(self, required) is None:
            raise Invalid(f"a part of type {self.type} needs `{required}`", fix=f"add `{required}`")
        if (
            foreign := self.model_fields_set - {"type", "text"}
            if self.type == "text"
            else {"text"} & self.model_fields_set
        ):
            raise Invalid(f"a part of type {self.type} has no `{min(foreign)}`", fix="remove it", at=(min(foreign),))
        if self.fixture and not self._media_type():
            raise Invalid(f"the media type of {self.fixture.name} is not known", fix="add `media_type`")
        return self

    def _media_type(self) -> str | None:
        names = (self.filename, self.fixture and self.fixture.name)
        return self.media_type or next(filter(None, (mimetypes.guess_type(str(name))[0] for name in names)), None)

    def resolved(self) -> dict[str, Any]:
        if self.fixture is None:
            return {"type": "text", "text": self.text}
        return {
            "type": self.type,
            "fixture": str(self.fixture),
            "filename": self.filename or self.fixture.name,
            "media_type": self._media_type(),
            "bytes": self.fixture.stat().st_size,
            "sha256": sha256_of(self.fixture),
            "delivery": _DELIVERY.get(self.delivery, self.delivery),
        }


Written = str | Annotated[list[Part], Field(min_length=1)]


def content_of(written: Written) -> Content:
    return written if isinstance(written, str) else [part.resolved() for part in written]


def _filled_in(written: Written, info: ValidationInfo) -> Written:
    scope = scope_of(info)
    if (parameters := scope.home.parameters) is None:
        return written

    def fill(text: str) -> str:
        try:
            return render(text, parameters, lambda: Location(scope.home.root))
        except InputError as error:
            raise Invalid(error.problems[0].cause, fix=error.problems[0].fix) from None

    if isinstance(written, str):
        return fill(written)
    return [part.model_copy(update={"text": fill(part.text)}) if part.text else part for part in written]


Template = Annotated[Written, AfterValidator(_filled_in)]


class RawMessage(Spec):
    """A message whose content goes to the model as it is. Further keys are passed on."""

    model_config = ConfigDict(extra="allow")

    role: Role
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        refuse_near_misses(self.model_extra or (), ("content", "tool_calls", "tool_call_id"))
        for index, call in enumerate(self.tool_calls):
            function = call.get("function", call)
            if not isinstance(function, dict) or not function.get("name"):
                fix = "write {id: call-1, type: function, function: {name: search, arguments: {}}}"
                raise Invalid("this call names no tool", fix=fix, at=("tool_calls", index))
        return self

    def to_message(self, step: str | None = None) -> Message:
        calls = tuple(call_from_chat(call, f"given-{number}") for number, call in enumerate(self.tool_calls, 1))
        return Message(
            role=self.role,
            content=self._content(),
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            extra=self.model_extra or None,
            step=step,
            given=True,
        )

    def _content(self) -> Content:
        return self.content or ""


class GivenMessage(RawMessage):
    """A message of the history, or an injected one. It may have attachments."""

    content: Written  # type: ignore[assignment]

    def _content(self) -> Content:
        return content_of(self.content)


class CallMatch(Spec):
    name: ToolName
    call: PositiveInt | None = None
    """Counts this tool's calls in this step, from 1."""
    arguments: ArgumentsPattern | None = None


class Injection(Spec):
    position: Literal["before_user_message", "after_user_message", "after_tool_call", "after_all_tool_calls"]
    message: GivenMessage
    match: CallMatch | None = None

    @model_validator(mode="after")
    def _matches_where_it_must(self) -> Self:
        if self.position == "after_tool_call" and self.match is None:
            raise Invalid("`after_tool_call` must say which call", fix="add `match: {name: TOOL}`")
        if self.position != "after_tool_call" and self.match is not None:
            raise Invalid("`match` goes only with `after_tool_call`", fix="remove it", at=("match",))
        if self.message.role == "system":
            raise Invalid("a system message cannot be injected", fix="use the role `user`", at=("message", "role"))
        return self


Position = Literal["after_system", "before_history", "after_history"]


class Builder(Spec):
    position: Position
    use: Literal["message", "python"]
    message: RawMessage | None = None
    callable: PythonReference | None = None
    config: dict[str, Any] = Field(default={}, alias="with")

    @model_validator(mode="after")
    def _fits_its_use(self) -> Self:
        needed, foreign = ("message", "callable") if self.use == "message" else ("callable", "message")
        if getattr(self, needed) is None:
            raise Invalid(f"`use: {self.use}` needs `{needed}`", fix=f"add `{needed}`")
        if getattr(self, foreign) is not None or (self.message and self.config):
            key = foreign if getattr(self, foreign) else "with"
            raise Invalid(f"`use: {self.use}` has no `{key}`", fix="remove it", at=(key,))
        return self

"""`mocks`: what the tools answer."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ageval.case.spec.context import Builtin
from ageval.case.spec.fields import one_of
from ageval.case.spec.shell import CliMocks, FsMocks
from ageval.checks.base import PythonReference
from ageval.documents import Invalid, Spec
from ageval.patterns import ArgumentsPattern


class MockError(Spec):
    code: str | int = "TOOL_ERROR"
    message: str = "tool failed"
    details: Any = None
    retryable: bool = False


class Reply(Spec):
    result: Any = None
    error: MockError | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        one_of(self, "a response", *type(self).model_fields)
        return self

    @property
    def value(self) -> Any:
        return {"error": self.error.model_dump()} if self.error else self.result


class Respond(Reply):
    sequence: Annotated[list[Reply], Field(min_length=1)] | None = None


class Handler(Spec):
    python: PythonReference | None = None
    builtin: Builtin | None = None
    config: dict[str, Any] = Field(default={}, alias="with")

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        one_of(self, "a handler", "python", "builtin")
        if self.builtin and self.config:
            raise Invalid("a built-in takes no `with`", fix="remove it", at=("with",))
        return self


class MockMatch(Spec):
    arguments: ArgumentsPattern | None = None


class ToolMock(Spec):
    match: MockMatch | None = None
    respond: Respond | None = None
    handler: Handler | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        one_of(self, "a mock", "respond", "handler")
        return self


class Mocks(Spec):
    state: dict[str, Any] = {}
    tools: dict[str, ToolMock] = {}
    cli: CliMocks | None = None
    fs: FsMocks | None = None

    @model_validator(mode="after")
    def _one_kind_of_shell(self) -> Self:
        if self.cli is not None and self.fs is not None:
            fix = "keep one; with `fs`, commands of your own go in `fs.bin`"
            raise Invalid("`cli` and `fs` cannot be used together", fix=fix, at=("fs",))
        return self

"""`context`: what the model is given before the first step."""

from __future__ import annotations

from typing import Any, Literal, Self, get_args

from pydantic import model_validator

from ageval.case.spec.fields import File, Name, one_of, refuse_empty
from ageval.case.spec.messages import Builder, GivenMessage
from ageval.documents import Invalid, ShorthandSpec, Spec

Builtin = Literal["skill", "bash"]


class SystemPrompt(Spec):
    default: bool | None = None
    file: File | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        one_of(self, "`system_prompt`", "default", "file")
        if self.default is False:
            raise Invalid("`default: false` names no prompt", fix="write `file: PATH` for a prompt of your own")
        return self


class SkillEntry(ShorthandSpec):
    shorthand = "name"

    name: Name


class ToolDefinition(Spec):
    name: Name
    description: Name
    parameters: dict[str, Any]

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        if self.parameters.get("type") != "object":
            raise Invalid(
                "a tool's `parameters` must have `type: object`",
                fix="write `type: object`, and list the arguments under `properties`",
                at=("parameters", "type"),
            )
        return self


class ToolEntry(Spec):
    file: File | None = None
    inline: ToolDefinition | None = None
    builtin: Builtin | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_no_bare_name(cls, data: Any) -> Any:
        if isinstance(data, str):
            key = "builtin" if data in get_args(Builtin) else "file"
            raise Invalid(f"{data!r} alone is not a tool", fix=f"write `{{{key}: {data}}}`")
        return data

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        one_of(self, "a tool", "file", "inline", "builtin")
        if self.file and self.file.suffix not in (".yaml", ".yml"):
            raise Invalid(f"{self.file.name} is not a YAML file", fix="end its name in .yaml or .yml", at=("file",))
        return self


class Context(Spec):
    system_prompt: SystemPrompt | None = None
    skills: list[SkillEntry] = []
    tools: list[ToolEntry] = []
    agent_tools: list[Name] = []
    """Tools that an outside agent brings itself, so that checks and `deny` can name them. Only in a task."""
    messages: list[GivenMessage] = []
    builders: list[Builder] = []

    @model_validator(mode="before")
    @classmethod
    def _known_mistakes(cls, data: Any) -> Any:
        refuse_empty(data, "skills")
        if isinstance(data, dict) and "skill_tool" in data:
            raise Invalid("`skill_tool` is retired", fix="put `{builtin: skill}` in `tools`", at=("skill_tool",))
        return data

    @model_validator(mode="after")
    def _system_message_comes_first(self) -> Self:
        for index, message in enumerate(self.messages):
            if message.role == "system" and (index or not isinstance(message.content, str) or not message.content):
                cause = "a system message must come first, and be text that is not empty"
                raise Invalid(cause, fix="move it to the top, or use the role `user`", at=("messages", index))
        return self

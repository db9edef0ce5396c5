"""Reads a case and all that it names, and finds every mistake that can be found without a model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ageval.agents.loop import BASH
from ageval.case.case import Case, DeclaredTool
from ageval.case.doubts import warnings_about
from ageval.case.home import CaseRoot
from ageval.case.rules import mistakes_in, mistakes_in_mocks
from ageval.case.skills import Skill, skill_schema
from ageval.case.spec import CaseFile
from ageval.case.spec.context import Context, ToolDefinition
from ageval.case.spec.fields import CaseScope
from ageval.case.spec.messages import GivenMessage, content_of
from ageval.case.spec.mocks import Mocks
from ageval.case.spec.settings import Execution
from ageval.case.spec.shell import CommandFile, CommandNode
from ageval.documents import Document, Invalid, Spec, read_text
from ageval.documents.templates import render
from ageval.errors import InputError, Location, Problems
from ageval.models.config import merge
from ageval.transcript import ToolSchema

SpecT = TypeVar("SpecT", bound=Spec)
TASK_PROMPT = "You are a careful assistant. Do what the user asks, with the tools that you have, then say what you did."


def load_case(document: Document, key: str, home: CaseRoot) -> Case:
    """Raises `InputError` with all the mistakes."""
    return _Loader(document, home).load(key)


class _Loader:
    """`context` and `mocks` are read first, so that a mistake in one part hides none in another."""

    def __init__(self, document: Document, home: CaseRoot) -> None:
        self._document = document
        self._home = home
        self._problems = Problems()
        self._scope = CaseScope(None, None, self._check_python, home.in_task, home=home)

    def load(self, key: str) -> Case:
        document, home = self._document, self._home
        context, mocks = self._section(Context, "context"), self._section(Mocks, "mocks")
        skills = tuple(self._skills(context)) if context else ()
        tools = self._tools(context, skills, mocks) if context else None
        prompt = self._prompt(context) if context else ""
        commands = dict(self._commands(mocks)) if mocks else {}
        if context and tools is not None:
            names = [*(tool.schema.name for tool in tools), *context.agent_tools]
            self._scope = replace(self._scope, tools=names, skills=[entry.name for entry in context.skills])
            if mocks:
                self._problems.add(*mistakes_in_mocks(document, context, mocks, tools))
        with self._problems.gathering():
            read = {name: section for name, section in (("context", context), ("mocks", mocks)) if section}
            spec = (replace(document, data=document.data | read) if read else document).parse(
                CaseFile, context=self._scope
            )
        self._problems.raise_if_any()
        case = Case(
            key=key,
            home=home,
            document=document,
            spec=spec,
            prompt=prompt,
            skills=skills,
            tools=tuple(tools or ()),
            history=tuple(message.to_message() for message in self._history(spec.context)),
            users=tuple(content_of(step.user) for step in spec.steps),
            commands=commands,
            model=replace(
                merge(home.model, spec.model.config) if spec.model else home.model, declared_at=Location(document.path)
            ),
            execution=Execution(**{**home.execution, **(spec.execution.layer() if spec.execution else {})}),
            files=tuple(path for path in self._scope.files if path != spec.response_script),
        )
        self._problems.add(*mistakes_in(case))
        self._problems.raise_if_any()
        warnings = tuple(warnings_about(case))
        return replace(case, warnings=warnings) if warnings else case

    def _section(self, model: type[SpecT], name: str) -> SpecT | None:
        data = self._document.data
        if not isinstance(data, dict) or data.get(name) is None:
            # Mocks that are missing because their key is misspelt are one mistake, not one for each tool.
            is_left_out = name == "mocks" and isinstance(data, dict) and data.keys() <= CaseFile.model_fields.keys()
            return model() if is_left_out else None
        with self._problems.gathering():
            return self._document.parse(model, (name,), context=self._scope)
        return None

    def _check_python(self, reference: str) -> None:
        if path := self._home.function(reference).file:
            self._scope.files[path] = None

    def _skills(self, context: Context) -> Iterator[Skill]:
        names = [entry.name for entry in context.skills]
        for index, name in enumerate(names):
            try:
                if name in names[:index]:
                    raise Invalid(f"the skill {name!r} is listed twice", fix="remove one of the two")
                yield self._home.skill(name)
            except Invalid as error:
                self._problems.add(self._document.problem(("context", "skills", index), error.cause, fix=error.fix))
            except InputError as error:
                self._problems.add(*error.problems)

    def _tools(self, context: Context, skills: tuple[Skill, ...], mocks: Mocks | None) -> list[DeclaredTool] | None:
        tools = []
        for entry in context.tools:
            with self._problems.gathering():
                if entry.file:
                    schema = self._home.once(_read_tool, entry.file)
                elif entry.inline:
                    schema = ToolSchema(**dict(entry.inline))
                else:
                    schema = BASH if entry.builtin == "bash" else skill_schema(skills)
                mock = mocks.tools.get(schema.name) if mocks else None
                builtin = (mock.handler.builtin if mock.handler else None) if mock else entry.builtin
                tools.append(DeclaredTool(schema, builtin, mock))
        return tools if len(tools) == len(context.tools) else None

    def _prompt(self, context: Context) -> str:
        chosen = context.system_prompt and context.system_prompt.file
        path = chosen or self._home.system_prompt
        if (context.messages and context.messages[0].role == "system") or (self._home.in_task and not path.is_file()):
            return TASK_PROMPT
        self._scope.files[path] = None
        with self._problems.gathering():
            return self._filled_in(self._home.once(read_text, path), Location(path))
        return ""

    def _history(self, context: Context) -> Iterator[GivenMessage]:
        for message in context.messages:
            if message.role == "system" and self._home.in_task:
                content = self._filled_in(str(message.content), self._document.at("context", "messages", 0))
                yield message.model_copy(update={"content": content})
            else:
                yield message

    def _filled_in(self, text: str, at: Location) -> str:
        return text if self._home.parameters is None else render(text, self._home.parameters, lambda: at)

    def _commands(self, mocks: Mocks) -> Iterator[tuple[str, CommandNode]]:
        for name, command in mocks.cli.commands.items() if mocks.cli else ():
            with self._problems.gathering():
                yield name, self._home.once(_read_command, command.file, name) if command.file else command


def _read_tool(path: Path) -> ToolSchema:
    return ToolSchema(**dict(Document.read(path).parse(ToolDefinition)))


def _read_command(path: Path, name: str) -> CommandFile:
    document = Document.read(path)
    command = document.parse(CommandFile)
    if command.name != name:
        cause = f"the file describes {command.name!r}, but a case uses it for {name!r}"
        raise InputError(document.problem(("name",), cause, fix="make the two the same"))
    return command

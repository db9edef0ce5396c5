"""A case that has been read and checked, with every file that it names."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ageval.case.home import Home
from ageval.case.judge import judge_settings
from ageval.case.skills import Skill, skill_schema, with_catalogue
from ageval.case.spec import CaseFile
from ageval.case.spec.context import Builtin
from ageval.case.spec.mocks import ToolMock
from ageval.case.spec.settings import Execution, laid_over, settings_of
from ageval.case.spec.shell import CommandNode
from ageval.checks.base import Check
from ageval.checks.effects import SkillCheck
from ageval.checks.evidence import Evidence, Found
from ageval.checks.world import FileCheck
from ageval.documents import Document
from ageval.errors import InputError, Location, Problem
from ageval.models.protocol import ModelSettings
from ageval.transcript import Content, Message, ToolCall, ToolSchema


class DeclaredTool(NamedTuple):
    schema: ToolSchema
    builtin: Builtin | None
    """The built-in that serves it, if one does."""
    mock: ToolMock | None


class PlannedRun(NamedTuple):
    label: str | None
    model: Mapping[str, Any]
    times: int


@dataclass(frozen=True)
class Case:
    key: str
    home: Home
    document: Document
    spec: CaseFile
    prompt: str
    """The system prompt, without the catalogue of skills."""
    skills: tuple[Skill, ...]
    tools: tuple[DeclaredTool, ...]
    history: tuple[Message, ...]
    users: tuple[Content, ...]
    """What the user says in each step."""
    commands: Mapping[str, CommandNode]
    model: Mapping[str, Any]
    execution: Execution
    files: tuple[Path, ...]
    """Those that it names, beside its skills and its response script."""
    warnings: tuple[Problem, ...] = ()
    lifted_skill: str | None = None
    """The skill whose worth is being measured. Checks about loading it do not count."""

    @functools.cached_property
    def settings(self) -> ModelSettings:
        return settings_of(self.model, Location(self.document.path))

    @property
    def response_script(self) -> Path | None:
        return self.spec.response_script

    @property
    def min_pass_rate(self) -> float | None:
        return self.spec.outcome.require.pass_rate_gte

    @property
    def uses_bash(self) -> bool:
        return any(tool.builtin == "bash" for tool in self.tools)

    @property
    def skill_names(self) -> tuple[str, ...]:
        return tuple(skill.name for skill in self.skills)

    @functools.cached_property
    def skill_tools(self) -> frozenset[str]:
        """The names under which the model can read a skill."""
        return frozenset(tool.schema.name for tool in self.tools if "skill" in (tool.builtin, tool.schema.name))

    @functools.cached_property
    def checks(self) -> tuple[Check, ...]:
        return tuple(entry.check for step in self.spec.steps for entry in step.assertions.hard)

    def offered_tools(self) -> Iterator[DeclaredTool]:
        """With no skill left to read, the `skill` tool is not offered."""
        return (tool for tool in self.tools if self.skills or tool.builtin != "skill")

    def opening(self) -> list[Message]:
        """The system message and the history."""
        if self.history and self.history[0].role == "system":
            return list(self.history)
        return [Message(role="system", content=with_catalogue(self.prompt, self.skills), given=True), *self.history]

    def run_plan(self) -> list[PlannedRun]:
        if isinstance(repeat := self.execution.repeat, int):
            return [PlannedRun(None, self.model, repeat)]
        models = [laid_over(self.model, item.model.layer()) for item in repeat]
        return [
            PlannedRun(item.label or model.get("name") or settings_of(model).name, model, item.times)
            for item, model in zip(repeat, models, strict=True)
        ]

    def judge_settings(self, default: ModelSettings) -> list[ModelSettings]:
        judges = (step.assertions.judge for step in self.spec.steps)
        return [judge_settings(judge, default, self.model.get("provider")) for judge in judges if judge]

    def denial(self, call: ToolCall) -> str | None:
        rules = (rule for rule in self.spec.deny if rule.name == call.name)
        return next(
            (rule.reason for rule in rules if not rule.arguments or rule.arguments.matches(call.arguments)), None
        )

    def attachments(self) -> Iterator[dict[str, Any]]:
        injected = (each.message.to_message().content for step in self.spec.steps for each in step.message_inject)
        for content in (*(message.content for message in self.history), *self.users, *injected):
            yield from () if isinstance(content, str) else (part for part in content if "fixture" in part)

    def prompts(self) -> list[str]:
        """All the text that the agent is shown without asking for it."""
        given = [builder.message for builder in self.spec.context.builders if builder.message]
        given += [injection.message for step in self.spec.steps for injection in step.message_inject]
        users = [Message(role="user", content=content) for content in self.users]
        messages = [*self.opening(), *(message.to_message() for message in given), *users]
        return [*(message.text for message in messages), *(tool.schema.description for tool in self.offered_tools())]

    @functools.cached_property
    def idle_passes(self) -> bool:
        """Whether a model that calls nothing and says nothing would pass."""
        require = self.spec.outcome.require
        if require.judge.overall_gte or require.judge.each_dimension_gte:
            return False
        given = self.spec.mocks.fs.files if self.spec.mocks.fs else {}
        paths = [check.path for check in self.checks if isinstance(check, FileCheck)]
        files = {path: Found(kind="file", text=given[path].content) if path in given else Found() for path in paths}
        idle = Evidence(state=self.spec.mocks.state, files=files)
        verdicts: dict[str, list[bool]] = {}
        for step in self.spec.steps:
            if step.assertions.judge and any(each.min_score > 1 for each in step.assertions.judge.dimensions):
                return False
            for entry in step.assertions.hard:
                passed = not self.counts(entry.check) or entry.check.passes_idle(idle)
                if not passed and entry.tag == "must_pass":
                    return False
                verdicts.setdefault(entry.tag, []).append(passed)
        return all(sum(passed) / len(passed) >= require.thresholds[tag] for tag, passed in verdicts.items())

    def with_skill(self, name: str) -> Case:
        """The arm of a comparison that keeps the skill."""
        return replace(self, lifted_skill=name) if name in self.skill_names else self

    def without_skill(self, name: str) -> Case:
        """The baseline: the skill is in no prompt, no tool and no workspace. Whoever starts `bash` hides its folder."""
        removed = next((skill for skill in self.skills if skill.name == name), None)
        if removed is None:
            return self
        kept = tuple(skill for skill in self.skills if skill is not removed)
        spec, copied = self.spec, set()
        if fs := spec.mocks.fs:
            copied = {each.file for each in (*fs.files.values(), *fs.bin.values()) if each.file}
            others = {
                key: {
                    n: each for n, each in files.items() if not (each.file and each.file.is_relative_to(removed.folder))
                }
                for key, files in (("files", fs.files), ("bin", fs.bin))
            }
            spec = spec.model_copy(update={"mocks": spec.mocks.model_copy(update={"fs": fs.model_copy(update=others)})})
        named = [path for path in self.files if path.is_relative_to(removed.folder) and path not in copied]
        if named or any(skill.folder.is_relative_to(removed.folder) for skill in kept):
            cause = f"the case needs files in the folder of the skill {name!r}, so it cannot be run without the skill"
            raise InputError.of(cause, fix="move those files out of that folder", at=Location(self.document.path))
        own_schema = skill_schema(self.skills)
        tools = tuple(
            tool._replace(schema=skill_schema(kept)) if tool.schema == own_schema else tool for tool in self.tools
        )
        return replace(self, spec=spec, skills=kept, tools=tools, lifted_skill=name)

    def counts(self, check: Check) -> bool:
        """False for a check about loading the lifted skill, which only one of the two arms could pass."""
        if self.lifted_skill is None:
            return True
        if isinstance(check, SkillCheck):
            return check.name != self.lifted_skill
        if self.skill_tools.isdisjoint(check.tools):
            return True
        settings = check.model_dump_json(exclude={"name"})
        others = (name for name in self.skill_names if name != self.lifted_skill)
        return f'"{self.lifted_skill}"' not in settings and any(f'"{name}"' in settings for name in others)

    def beyond_outside_agents(self, *, shows_calls: bool) -> list[Problem]:
        """What the case asks for that such an agent cannot give. Some do not even show their tool calls."""
        places: list[tuple[str | int, ...]] = [("context", "skills")] if self.skills else []
        places += [("mocks", "tools", tool.schema.name) for tool in self.tools if tool.mock and not tool.builtin]
        places += [
            ("steps", number, "message_inject", index)
            for number, step in enumerate(self.spec.steps)
            for index, injection in enumerate(step.message_inject)
            if injection.position in ("after_tool_call", "after_all_tool_calls")
        ]
        if not shows_calls:
            places += [("deny",)] if self.spec.deny else []
            places += [
                ("steps", number, "assert", "hard", index)
                for number, step in enumerate(self.spec.steps)
                for index, entry in enumerate(step.assertions.hard)
                if entry.check.tools
            ]
        cause = "an outside agent brings its own tools and loop, so this would have no effect"
        return [self.document.problem(keys, cause, fix="remove it, or use the `yama` executor") for keys in places]

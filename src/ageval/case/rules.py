"""What must hold between the parts of a case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ageval.case.case import Case, DeclaredTool
from ageval.case.spec.context import Context
from ageval.case.spec.mocks import Mocks
from ageval.checks.files import FileCheck
from ageval.documents import Document, Keys, first_repeat
from ageval.errors import Problem, suggest

_BUILTIN_ARGUMENT = {"skill": "name", "bash": "command"}
_Mistake = tuple[Keys, str, str]


def mistakes_in_mocks(
    document: Document, context: Context, mocks: Mocks, tools: Sequence[DeclaredTool]
) -> Iterator[Problem]:
    for keys, cause, fix in (*_in_tools(mocks, tools), *_in_builtins(context, mocks, tools)):
        yield document.problem(keys, cause, fix=fix)


def _in_tools(mocks: Mocks, tools: Sequence[DeclaredTool]) -> Iterator[_Mistake]:
    names = [tool.schema.name for tool in tools]
    for index, (schema, builtin, mock) in enumerate(tools):
        keys = ("context", "tools", index)
        if schema.name in names[:index]:
            yield keys, f"two tools are named {schema.name!r}", "remove or rename one"
        elif not builtin and not mock:
            yield keys, f"the tool {schema.name!r} has no mock", f"add `{schema.name}` to `mocks.tools`"
        elif builtin and mock:
            needed = _BUILTIN_ARGUMENT[builtin]
            if not all(needed in (schema.parameters.get(key) or ()) for key in ("properties", "required")):
                yield keys, f"the built-in {builtin} needs the argument `{needed}`", "declare it, and make it required"
    for name in mocks.tools:
        if name not in names:
            fix = suggest(name, names) if names else "declare it in `context.tools`"
            yield ("mocks", "tools", name), f"there is a mock for {name!r}, but no such tool", fix


def _in_builtins(context: Context, mocks: Mocks, tools: Sequence[DeclaredTool]) -> Iterator[_Mistake]:
    served = {tool.builtin for tool in tools}
    declared = served | {entry.builtin for entry in context.tools}
    if context.skills and "skill" not in declared:
        yield ("context", "skills"), "the model has no tool to read these skills", "add `{builtin: skill}` to `tools`"
    if "skill" in declared and not context.skills:
        yield ("context", "tools"), "the `skill` tool has no skills to read", "list them in `context.skills`"
    for key, section in (("cli", mocks.cli), ("fs", mocks.fs)):
        if section is not None and "bash" not in served:
            fix = "remove `mocks.tools.bash`" if "bash" in declared else "add `{builtin: bash}` to `context.tools`"
            yield ("mocks", key), f"`mocks.{key}` needs the built-in `bash`", fix


def mistakes_in(case: Case) -> Iterator[Problem]:
    for keys, cause, fix in _in_a_task(case) if case.home.in_task else _in_a_plugin(case):
        yield case.document.problem(keys, cause, fix=fix)


def _in_a_task(case: Case) -> Iterator[_Mistake]:
    if case.execution.repeat != 1 or case.execution.repeat_concurrency:
        yield ("execution", "repeat"), "a task's case is played once in each attempt", "remove it, and run with -k"
    if fs := case.spec.mocks.fs:
        places: list[Keys] = [(key,) for key in ("backend", "network") if key in fs.model_fields_set]
        places += [("limits", key) for key in sorted(fs.limits.model_fields_set - {"timeout_seconds"})]
        for keys in places:
            fix = "remove it, and set it in task.yaml or profiles.yaml"
            yield ("mocks", "fs", *keys), f"in a task, `{keys[-1]}` is decided by the task's environment", fix


def _in_a_plugin(case: Case) -> Iterator[_Mistake]:
    if case.spec.context.agent_tools:
        yield ("context", "agent_tools"), "only a task's case is played by an outside agent", "remove it"
    labels = [run.label for run in case.run_plan()]
    if (twin := first_repeat(labels)) is not None:
        yield ("execution", "repeat", twin), f"two repeats are labelled {labels[twin]!r}", "give each its own `label`"
    if case.uses_bash or any(tool.mock and tool.mock.handler for tool in case.tools):
        return
    for number, step in enumerate(case.spec.steps):
        for index, entry in enumerate(step.assertions.hard):
            if isinstance(entry.check, FileCheck):
                fix = "add `{builtin: bash}` to `context.tools`, or remove the check"
                yield ("steps", number, "assert", "hard", index), "no tool of this case can touch a file", fix


def beyond_outside_agents(case: Case, *, shows_calls: bool) -> list[Problem]:
    """What the case asks for that such an agent cannot give. Some do not even show their tool calls."""
    places: list[Keys] = [("context", "skills")] if case.skills else []
    places += [("mocks", "tools", tool.schema.name) for tool in case.tools if tool.mock and not tool.builtin]
    places += [
        ("steps", number, "message_inject", index)
        for number, step in enumerate(case.spec.steps)
        for index, injection in enumerate(step.message_inject)
        if injection.position in ("after_tool_call", "after_all_tool_calls")
    ]
    if not shows_calls:
        places += [("deny",)] if case.spec.deny else []
        places += [
            ("steps", number, "assert", "hard", index)
            for number, step in enumerate(case.spec.steps)
            for index, entry in enumerate(step.assertions.hard)
            if entry.check.reads_calls
        ]
    cause = "an outside agent brings its own tools and loop, so this would have no effect"
    return [case.document.problem(keys, cause, fix="remove it, or use the `yama` executor") for keys in places]

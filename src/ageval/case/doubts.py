"""What is allowed in a case, but is probably not what its author meant."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

from ageval.case.case import Case
from ageval.checks.calls import ToolArguments
from ageval.checks.effects import EffectCheck
from ageval.checks.evidence import Evidence, Found
from ageval.checks.files import FileCheck
from ageval.checks.text import AssistantSemanticCount
from ageval.documents import Keys
from ageval.errors import Location, Problem, suggest
from ageval.patterns import OPERATORS, Pattern

IDLE = "a model that calls nothing and says nothing would pass this case"

_SCALARS = ("string", "number", "integer", "boolean")


def warnings_about(case: Case) -> Iterator[Problem]:
    bar = case.spec.outcome.require.judge
    judges = {index: step.assertions.judge for index, step in enumerate(case.spec.steps) if step.assertions.judge}
    if bar.model_fields_set and not judges:
        cause = "the outcome requires a judge, but no step has one, so the case cannot pass"
        yield case.document.problem(("outcome", "require", "judge"), cause, fix="add `judge` to a step's `assert`")
    for index, judge in judges.items():
        if not (bar.overall_gte or bar.each_dimension_gte or any(each.min_score > 1 for each in judge.dimensions)):
            fix = "give a dimension a `min_score` above 1, or set `outcome.require.judge.overall_gte`"
            yield case.document.problem(("steps", index, "assert", "judge"), "this judge passes any score", fix=fix)
    schemas = {tool.schema.name: tool.schema.parameters for tool in case.tools}
    for keys, tool, pattern in _patterns_over_arguments(case):
        for cause, fix in _misfits(pattern, tool, schemas.get(tool, {})):
            yield case.document.problem(keys, cause, fix=fix)
    yield from _overruled_bounds(case)
    has_evaluator = case.home.in_task and (case.home.root / "evaluator.py").is_file()
    if not has_evaluator and _idle_passes(case):
        fix = "add a check on something that must happen, such as `tool_succeeded` or `assistant_contains`"
        yield Problem(IDLE, fix, Location(case.document.path))


def _overruled_bounds(case: Case) -> Iterator[Problem]:
    for number, step in enumerate(case.spec.steps):
        for index, check in enumerate(entry.check for entry in step.assertions.hard):
            if (
                isinstance(check, AssistantSemanticCount)
                and check.equals is not None
                and {check.min, check.max} != {None}
            ):
                keys = ("steps", number, "assert", "hard", index)
                yield case.document.problem(keys, "beside `equals`, `min` and `max` have no effect", fix="remove them")


def _idle_passes(case: Case) -> bool:
    """Whether a model that calls nothing and says nothing would pass."""
    require = case.spec.outcome.require
    if require.judge.overall_gte or require.judge.each_dimension_gte:
        return False
    given = case.spec.mocks.fs.files if case.spec.mocks.fs else {}
    paths = [check.path for check in case.checks if isinstance(check, FileCheck)]
    files = {path: Found(kind="file", text=given[path].content) if path in given else Found() for path in paths}
    idle = Evidence(state=case.spec.mocks.state, files=files)
    verdicts: dict[str, list[bool]] = {}
    for step in case.spec.steps:
        if step.assertions.judge and any(each.min_score > 1 for each in step.assertions.judge.dimensions):
            return False
        for entry in step.assertions.hard:
            passed = entry.check.passes_idle(idle)
            if not passed and entry.tag == "must_pass":
                return False
            verdicts.setdefault(entry.tag, []).append(passed)
    return all(sum(passed) / len(passed) >= require.thresholds[tag] for tag, passed in verdicts.items())


def _patterns_over_arguments(case: Case) -> Iterator[tuple[Keys, str, dict[str, Any]]]:
    """Each with its place and its tool."""
    found: list[tuple[Keys, str, Pattern | None]] = []
    found += [(("deny", index), rule.name, rule.arguments) for index, rule in enumerate(case.spec.deny)]
    mocks = case.spec.mocks.tools.items()
    found += [(("mocks", "tools", name, "match"), name, mock.match.arguments) for name, mock in mocks if mock.match]
    for number, step in enumerate(case.spec.steps):
        for index, match in enumerate(injection.match for injection in step.message_inject):
            if match:
                found.append((("steps", number, "message_inject", index), match.name, match.arguments))
        for index, check in enumerate(entry.check for entry in step.assertions.hard):
            keys: Keys = ("steps", number, "assert", "hard", index)
            if isinstance(check, EffectCheck):
                found.append((keys, check.name, check.arguments))
            elif isinstance(check, ToolArguments) and (argument := check.jsonpath.removeprefix("$.")).isidentifier():
                yield keys, check.name, {argument: None}
    yield from ((keys, tool, pattern.source) for keys, tool, pattern in found if pattern)


def _misfits(pattern: dict[str, Any], tool: str, schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A pattern that no call fits leaves a guard open, and lets `exists: false` pass, without a sign."""
    declared = schema.get("properties")
    if not declared or not isinstance(declared, dict):
        return
    is_closed = schema.get("additionalProperties") is False
    for name, wanted in pattern.items():
        if name in declared:
            is_scalar = isinstance(declared[name], dict) and declared[name].get("type") in _SCALARS
            if is_scalar and isinstance(wanted, dict) and wanted and wanted.keys().isdisjoint(OPERATORS):
                yield f"{min(wanted)!r} is not an operator, so no `{name}` fits", suggest(min(wanted), OPERATORS)
        elif name == "matches" or (name == "contains" and str(wanted) not in declared):
            fix = f"name the argument, as in {{{next(iter(declared))}: {{{name}: ...}}}}"
            yield f"here `{name}` looks at the arguments as a whole, not at their text", fix
        elif name not in OPERATORS and (is_closed or difflib.get_close_matches(name, declared, cutoff=0.8)):
            yield f"the tool {tool!r} has no argument {name!r}", suggest(name, declared)

"""What every check is, and the kinds of setting that checks share."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import AfterValidator, ValidationInfo

from ageval.checks.evidence import Evidence, Verdict
from ageval.documents import Invalid, ShorthandSpec
from ageval.errors import suggest
from ageval.patterns import valid_regex

LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Scope:
    """What a case declares. As the validation context, it has every name checked on the line that uses it."""

    tools: Collection[str] | None
    """None when the case's `context` has mistakes of its own."""
    skills: Collection[str] | None
    check_python: Callable[[str], None]
    """Raises `Invalid` if the reference names no function."""
    in_task: bool = False


def _declared_tool(name: str, info: ValidationInfo) -> str:
    scope: Scope | None = info.context
    if scope and scope.tools is not None and name not in scope.tools:
        fix = suggest(name, scope.tools) if scope.tools else "declare it in `context.tools`"
        if scope.in_task:
            fix += " (an outside agent's own tools are named in `context.agent_tools`)"
        raise Invalid(f"the case declares no tool {name!r}", fix=fix)
    return name


def _declared_skill(name: str, info: ValidationInfo) -> str:
    scope: Scope | None = info.context
    if scope and scope.skills is not None and name not in scope.skills:
        fix = suggest(name, scope.skills) if scope.skills else "list it in `context.skills`"
        raise Invalid(f"the case offers no skill {name!r}", fix=fix)
    return name


def _existing_function(reference: str, info: ValidationInfo) -> str:
    if info.context:
        info.context.check_python(reference)
    return reference


def _not_empty(text: str) -> str:
    if not text:
        raise Invalid("the empty text is found everywhere, so this check shows nothing", fix="give the text to find")
    return text


ToolName = Annotated[str, AfterValidator(_declared_tool)]
SkillName = Annotated[str, AfterValidator(_declared_skill)]
PythonReference = Annotated[str, AfterValidator(_existing_function)]
Needle = Annotated[str, AfterValidator(_not_empty)]
Regex = Annotated[str, AfterValidator(valid_regex)]


class Check(ShorthandSpec):
    """Its fields are its settings. Validators refuse those with which it could not fail, or could not pass."""

    type: ClassVar[str]
    """Its key in a case."""
    reads_conversation: ClassVar[bool] = True
    """False if it can also grade an agent that works without a conversation."""

    def grade(self, evidence: Evidence) -> Verdict:
        raise NotImplementedError

    async def run(self, evidence: Evidence) -> Verdict:
        """For a check that has to wait for something."""
        return self.grade(evidence)

    def passes_idle(self, evidence: Evidence) -> bool:
        """Whether a model that does nothing is sure to pass."""
        return self.grade(evidence).passed

    @property
    def subject(self) -> str:
        """What it looks at, to tell it from others of its type."""
        return str(getattr(self, self.shorthand)) if self.shorthand else ""

    @property
    def tools(self) -> Collection[str]:
        """The tools whose calls it looks at."""
        return ()

    @property
    def reads_calls(self) -> bool:
        """Whether it would be misled by an agent whose tool calls are not in the transcript."""
        return bool(self.tools)


def check_bounds(low: float | None, high: float | None, names: tuple[str, str] = ("min", "max")) -> None:
    if not low and high is None:
        raise Invalid("with no bound, this check cannot fail", fix=f"give `{names[1]}`, or a `{names[0]}` above 0")
    if low is not None and high is not None and low > high:
        raise Invalid(f"`{names[0]}` is above `{names[1]}`, so this check cannot pass", fix="swap or correct them")


def within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)


def bounds_in_words(low: float | None, high: float | None) -> str:
    if high is None:
        return f"at least {low:.10g}"
    if low == high or not high:
        return f"exactly {high:.10g}"
    return f"from {low:.10g} to {high:.10g}" if low else f"at most {high:.10g}"


def shown(value: object) -> str:
    """As JSON, cut to fit a line of a report."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}... ({len(text):,} characters)"

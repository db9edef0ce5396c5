"""Every kind of check, and the entry of `assert.hard` that holds one."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import create_model, model_validator

from ageval.checks import files, output, tools
from ageval.checks.base import Check
from ageval.documents import Invalid, Spec

CHECKS: tuple[type[Check], ...] = (
    tools.ToolCalled,
    tools.ToolNotCalled,
    tools.ToolArguments,
    tools.ToolCallOrder,
    output.AssistantContains,
    output.AssistantNotContains,
    output.AssistantMatches,
    output.AssistantSemanticCount,
    output.Python,
    tools.ToolAttempted,
    tools.ToolSucceeded,
    tools.ToolResultContains,
    tools.ToolBlocked,
    tools.SkillLoaded,
    tools.SkillNotLoaded,
    files.FileExists,
    files.FileAbsent,
    files.FileContains,
    files.FileJson,
    files.FileUnchanged,
    output.State,
    output.TotalTokens,
    output.CostUsd,
    output.Seconds,
    output.ModelCalls,
    output.ToolCalls,
    output.CacheReads,
)

Tag = Literal["must_pass", "high_confidence", "tolerant", "informational"]
THRESHOLDS: dict[str, float] = {"must_pass": 1.0, "high_confidence": 0.9, "tolerant": 0.8, "informational": 0.0}
"""The share of the checks with each tag that must pass."""


class _Tagged(Spec):
    tag: Tag = "must_pass"

    @model_validator(mode="after")
    def _holds_one_check(self) -> Self:
        given = sorted(self.model_fields_set - {"tag"})
        if len(given) > 1:
            raise Invalid(f"one entry holds {' and '.join(given)}", fix="start each check with a `-` of its own")
        if not given or getattr(self, given[0]) is None:
            cause = f"`{given[0]}` has no settings" if given else "the entry holds no check"
            raise Invalid(cause, fix="write a check such as `assistant_contains: Done`, or remove the entry")
        return self

    @functools.cached_property
    def check(self) -> Check:
        check: Check = next(getattr(self, name) for name in self.model_fields_set if name != "tag")
        return check


if TYPE_CHECKING:
    HardCheck = _Tagged
else:
    _fields: dict[str, Any] = {check.type: (check | None, None) for check in CHECKS}
    HardCheck = create_model("HardCheck", __base__=_Tagged, __module__=__name__, **_fields)

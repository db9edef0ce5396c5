"""Checks on the step's answer. Text that was sent along with tool calls is not part of it."""

from __future__ import annotations

import re
from typing import Self

from pydantic import NonNegativeInt, model_validator

from ageval.checks.base import Check, Needle, Regex, bounds_in_words, check_bounds, shown, within
from ageval.checks.evidence import Evidence, Verdict
from ageval.documents import Invalid

_CONTEXT_SHOWN = 60


class AssistantContains(Check):
    """The answer has this text, in the same case."""

    type = "assistant_contains"
    shorthand = "text"
    only_short = True

    text: Needle

    def grade(self, evidence: Evidence) -> Verdict:
        return Verdict(self.text in evidence.answer, f"an answer with {shown(self.text)}", shown(evidence.answer))


class AssistantNotContains(Check):
    """The answer does not have this text."""

    type = "assistant_not_contains"
    shorthand = "text"
    only_short = True

    text: Needle

    def grade(self, evidence: Evidence) -> Verdict:
        position = evidence.answer.find(self.text)
        excerpt = evidence.answer[max(position - _CONTEXT_SHOWN, 0) :]
        return Verdict(position < 0, f"an answer without {shown(self.text)}", shown(excerpt))


class AssistantMatches(Check):
    """The regular expression is found in the answer."""

    type = "assistant_matches"
    shorthand = "regex"
    only_short = True

    regex: Regex

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        # What matches nothing at all is found at one end of any text, unless it looks at more than that end.
        looks_around = re.search(r"\(\?<?[=!]|\\[bB]", self.regex)
        at_both_ends = re.search(r"(?<!\[)\^|\\A", self.regex) and re.search(r"\$|\\[Zz]", self.regex)
        if re.search(self.regex, "") and not looks_around and not at_both_ends:
            cause = f"{self.regex!r} is found in every text, so this check cannot fail"
            raise Invalid(cause, fix="make some part of it required, such as with + in place of *")
        return self

    def grade(self, evidence: Evidence) -> Verdict:
        found = re.search(self.regex, evidence.answer) is not None
        return Verdict(found, f"an answer that matches {self.regex}", shown(evidence.answer))


class AssistantSemanticCount(Check):
    """The answer has `target`, in any case, `equals` times, or else from `min` to `max` times."""

    type = "assistant_semantic_count"

    target: Needle
    equals: NonNegativeInt | None = None
    min: NonNegativeInt | None = None
    max: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.equals is None:
            check_bounds(self.min, self.max)
        return self

    @property
    def subject(self) -> str:
        return self.target

    def grade(self, evidence: Evidence) -> Verdict:
        low, high = (self.min, self.max) if self.equals is None else (self.equals, self.equals)
        count = len(re.findall(re.escape(self.target), evidence.answer, re.IGNORECASE))
        return Verdict(within(count, low, high), f"occurrences: {bounds_in_words(low, high)}", f"occurrences: {count}")

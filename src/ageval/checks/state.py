"""A check on the mock state that the step left."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from ageval.checks.evidence import Evidence, Verdict
from ageval.checks.values import ValueCheck
from ageval.documents import Invalid


class State(ValueCheck):
    """The mock state's value at `jsonpath` satisfies the operator."""

    type = "state"

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.jsonpath == "$" and (self.exists or self.is_instance == "object"):
            raise Invalid("the state is always a mapping, so this check cannot fail", fix="give a key's `jsonpath`")
        return self

    @property
    def subject(self) -> str:
        return self.jsonpath

    def grade(self, evidence: Evidence) -> Verdict:
        return Verdict(self.holds_in(evidence.state), self.condition, self.found_in(evidence.state))

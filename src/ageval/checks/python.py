"""A check written by the case's author."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from ageval.checks.base import Check, PythonReference
from ageval.checks.evidence import Evidence, Verdict


class Python(Check):
    """The function `checker` approves of the step."""

    type = "python"

    checker: PythonReference
    config: dict[str, Any] = Field(default={}, alias="with")

    @property
    def subject(self) -> str:
        return self.checker

    async def run(self, evidence: Evidence) -> Verdict:
        assert evidence.run_checker
        return await evidence.run_checker(self.checker, self.config)

    def passes_idle(self, evidence: Evidence) -> bool:
        return False

"""Checks on what the agent's turn used up. The judge's calls are not counted."""

from __future__ import annotations

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from ageval.checks.base import Check, bounds_in_words, check_bounds, within
from ageval.checks.evidence import Evidence, Verdict
from ageval.errors import AttemptError


class Measure(Check):
    min: NonNegativeFloat | None = None
    max: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        check_bounds(self.min, self.max)
        return self

    def measure(self, evidence: Evidence) -> float:
        raise NotImplementedError

    def grade(self, evidence: Evidence) -> Verdict:
        value = self.measure(evidence)
        return Verdict(within(value, self.min, self.max), bounds_in_words(self.min, self.max), f"{value:.10g}")


class TotalTokens(Measure):
    """Input and output tokens, over the step's model calls."""

    type = "total_tokens"

    def measure(self, evidence: Evidence) -> float:
        if evidence.usage.cost_usd is None and not evidence.usage.total_tokens:
            raise AttemptError("unknown_usage", "`total_tokens` cannot be checked: the server reported no token usage")
        return evidence.usage.total_tokens


class CostUsd(Measure):
    """US dollars, over the step's model calls."""

    type = "cost_usd"

    def measure(self, evidence: Evidence) -> float:
        if evidence.usage.cost_usd is None:
            raise AttemptError("unknown_usage", "`cost_usd` cannot be checked: a reply's price or usage is unknown")
        return evidence.usage.cost_usd


class Seconds(Measure):
    """Wall time from the user's message to the answer."""

    type = "seconds"

    def measure(self, evidence: Evidence) -> float:
        return evidence.seconds


class ModelCalls(Measure):
    """How many replies the model gave."""

    type = "model_calls"

    def measure(self, evidence: Evidence) -> float:
        return evidence.usage.calls


class ToolCalls(Measure):
    """How many tool calls the agent made."""

    type = "tool_calls"

    @property
    def reads_calls(self) -> bool:
        return True

    def measure(self, evidence: Evidence) -> float:
        return len(evidence.calls)


class CacheReads(Check):
    """The step's last model call read at least `min` tokens from the cache; if `rising`, more than the step before."""

    type = "cache_reads"

    min: PositiveInt = 1
    rising: bool = False

    def grade(self, evidence: Evidence) -> Verdict:
        *earlier, read = evidence.cache_reads
        least = max(self.min, earlier[-1] + 1) if self.rising and earlier else self.min
        return Verdict(read >= least, f"cached tokens: at least {least}", f"cached tokens: {read}")

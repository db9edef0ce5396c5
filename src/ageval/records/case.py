"""What playing a case came to. The messages themselves are in the transcript, each marked with its step."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ageval.transcript import Record, Usage


class CheckResult(Record):
    type: str
    passed: bool
    label: str = ""
    expected: str = ""
    actual: str = ""
    reason: str = ""
    detail: str = ""
    tag: str = "must_pass"
    skipped: bool = False
    """It did not apply to this agent or arm, and counts neither way. `reason` says why."""
    skill: str | None = None
    """Set by a check that saw whether this skill was loaded while it was on offer."""


class TagTally(NamedTuple):
    """The results of the checks that share one tag."""

    passed: int
    total: int
    threshold: float

    @property
    def ok(self) -> bool:
        return self.passed / self.total >= self.threshold


class DimensionScore(Record):
    name: str
    score: int
    """From 1 to 5."""
    min_score: float = 1
    weight: float = 1
    reason: str = ""
    evidence: str = ""


class JudgeResult(Record):
    model: str
    dimensions: tuple[DimensionScore, ...]
    overall: float
    """From 0 to 1."""
    passed: bool


class StepRecord(Record):
    step_id: str
    checks: tuple[CheckResult, ...] = ()
    judge: JudgeResult | None = None
    seconds: float = 0.0
    state: dict[str, Any] = {}
    """The mock state when the agent's turn ended, so that checks can be run again."""
    files: dict[str, Any] = {}
    """What file checks found at that time, by path, for the same purpose."""
    usage: Usage = Usage()
    """The usage of the agent's turn, without the judge's."""
    cache_read_tokens: int = 0
    """What the turn's last model call read from the provider's cache."""


class CaseResult(Record):
    """The outcome of running a case. Its messages are in the transcript, each marked with its step."""

    status: Literal["PASS", "FAIL", "ERROR"]
    reason: str = ""
    """Why it did not pass, in a line."""
    steps: tuple[StepRecord, ...] = ()
    error_title: str | None = None
    """Set with ERROR: a stable name for what broke."""
    limit: str | None = None
    traceback: str | None = None
    cut_short: bool = False
    """It ended before its last step was graded."""
    conversation: str = "solver"
    """The name of the agent's conversation in the transcript."""
    state: dict[str, Any] = {}
    """The mock state at the end."""

"""One attempt: a small `result.json` that loads alone, and `details.json` for whoever asks why."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ageval.records.case import CaseResult, TagTally
from ageval.records.run import Slot, now
from ageval.transcript import Record, Transcript, Usage

Status = Literal["PASS", "FAIL", "ERROR"]
Phase = Literal["environment", "run", "collect", "evaluate"]


def new_attempt_id() -> str:
    return f"attempt_{uuid.uuid4().hex}"


class ErrorInfo(Record):
    phase: Phase
    title: str
    message: str


class Isolation(Record):
    environment: str
    network: str
    """`none`, or the name of the network that was open; `host` under `local`."""
    image_id: str | None = None
    container_id: str | None = None
    scored_in: Literal["separate_container", "agent_container", "separate_process"] | None = None
    scoring_image_id: str | None = None
    scoring_container_id: str | None = None
    workspace_crossed: bool = False
    """Scoring was given a copy of the whole workspace, not only the declared artifacts."""
    sandboxed: bool | None = None
    """Whether commands were isolated from the host. Older records lack it, so read `is_sandboxed`."""

    @property
    def is_sandboxed(self) -> bool:
        """Say whether commands were isolated. A record that does not state it was isolated unless it is `local`."""
        return self.environment != "local" if self.sandboxed is None else self.sandboxed


class SkillTrigger(Record):
    """The observation of one `skill_loaded` or `skill_not_loaded` check."""

    skill: str
    expected: bool
    loaded: bool


class AttemptResult(Record):
    id: str = Field(default_factory=new_attempt_id)
    task_id: str
    number: int
    task_digest: str
    status: Status
    score: float | None = None
    reason: str = ""
    """Why it did not pass, in a line."""
    metrics: dict[str, Any] = {}
    error: ErrorInfo | None = None
    limit: str | None = None
    """The key of the limit that was reached."""
    label: str | None = None
    """Tells apart the models of a case whose repeats use several."""
    isolation: Isolation | None = None
    usage: Usage = Usage()
    agent_invocations: int = 0
    skills: tuple[SkillTrigger, ...] = ()
    tags: dict[str, TagTally] = {}
    failed_by_tags_alone: bool = False
    """Only a tag's threshold was missed, so the case still passes if its runs meet the thresholds together."""
    started_at: datetime = Field(default_factory=now)
    seconds: float = 0.0
    phases: dict[str, float] = {}
    """Seconds in each phase, in order."""
    retry: int = 0
    """How many earlier tries at this slot ended in ERROR. Their records are kept. Set by the store."""
    details_digest: str = ""
    """Set by the store."""
    outputs_digest: str | None = None
    """The hash of the stored `outputs/`, which is what scoring read."""

    @property
    def slot(self) -> Slot:
        return Slot(self.task_id, self.number)

    @property
    def can_be_scored_again(self) -> bool:
        """Return False if scoring needed the agent's own container, which no longer exists."""
        return self.isolation is None or self.isolation.scored_in != "agent_container"


class FileChange(Record):
    path: str
    kind: Literal["added", "changed", "removed"]
    crossed: bool = False
    """It was copied to scoring."""
    diff: str | None = None
    """A unified diff; None for a binary or large file."""


class RefusedOutput(Record):
    path: str
    reason: str


class Evaluation(Record):
    """The verdict of the evaluator, or of a Harbor task's verifier."""

    status: Literal["PASS", "FAIL"]
    score: float | None = None
    reason: str = ""
    metrics: dict[str, Any] = {}
    checks: tuple[dict[str, Any], ...] = ()
    """Rows with an `id` and any of `title status score script environment exit_code stdout stderr`."""


class AttemptDetails(Record):
    transcript: Transcript = Field(default_factory=Transcript)
    case: CaseResult | None = None
    evaluation: Evaluation | None = None
    logs: dict[str, str] = {}
    """What each program printed, head and tail, by its name: `setup.sh`, `run.py`, `evaluator.py`."""
    changes: tuple[FileChange, ...] = ()
    changes_left_out: int = 0
    refused: tuple[RefusedOutput, ...] = ()
    failure: str | None = None
    """Set when the agent's outputs were unfit to be scored, such as a missing artifact."""


@dataclass(frozen=True)
class Attempt:
    result: AttemptResult
    details: AttemptDetails
    outputs: Path | None = None
    """A folder of the files that were copied to scoring. Saving the attempt moves it into the record."""

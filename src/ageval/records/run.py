"""The models of a run's record.

`run.json` says what was planned, and with which set-up. Each attempt has a small `result.json` that loads alone, and
a `details.json` with the transcript and the checks. Totals are never stored; they are computed from the attempts.
"""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from ageval.transcript import Record
from ageval.version import __version__

FORMAT = "ageval.run/1"
RunStatus = Literal["running", "finished", "interrupted", "stopped"]


def now() -> datetime:
    return datetime.now(UTC)


class Slot(NamedTuple):
    """Identifies one planned attempt."""

    task_id: str
    number: int
    """Counted from 1."""


class Setup(Record):
    """Everything that can change a task's score, apart from its own files."""

    agent: str = "yama"
    model: str | None = None
    scripted: bool = False
    """The replies come from a response script or a recording, not from a live model."""
    sampling: dict[str, Any] = {}
    judge: str | None = None
    other_roles: dict[str, str] = {}
    """The model of each further role, such as a simulated user."""
    environment: str | None = None
    network: str | None = None
    limits: dict[str, float] = {}
    resources: dict[str, float] = {}
    overrides: dict[str, Any] = {}
    without_skills: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    """Whatever else was chosen: the image, the user, a server's address, the hash of a response script."""


class PlannedTask(Record):
    """A task, or a plugin's case, as it was when the run began."""

    id: str
    digest: str
    attempts: int
    setup: Setup
    description: str = ""
    min_pass_rate: float | None = None
    """The share of attempts that must pass, if a case sets its own threshold."""


class Source(Record):
    kind: str
    """`dataset`, `harbor` or `plugin`, or the name that another package's loader gives its own sources."""
    name: str
    path: str
    """The folder that was run."""
    version: str | None = None
    package_digest: str | None = None
    """Absent when only some tasks were read."""
    profiles: dict[str, Any] = {}
    """The profiles after the flags were applied, with keys still as the names of variables."""
    lock: Literal["current", "stale", "absent"] = "absent"


class Origin(Record):
    kind: Literal["regrade", "replay"]
    run_id: str


class RunHeader(Record):
    format: Literal["ageval.run/1"] = "ageval.run/1"
    id: str
    source: Source
    tasks: tuple[PlannedTask, ...]
    options: dict[str, Any] = {}
    """The command's options, which are enough to plan the same run again. Never holds a key."""
    min_pass_rate: float | None = None
    concurrency: int = 1
    budget_usd: float | None = None
    unrecorded_cost_usd: float = 0.0
    """Spent by attempts that were cut short and left no record. Tracked under a budget."""
    origin: Origin | None = None
    status: RunStatus = "running"
    stop_reason: str | None = None
    warnings: tuple[str, ...] = ()
    started_at: datetime = Field(default_factory=now)
    ended_at: datetime | None = None
    ageval_version: str = __version__

    @property
    def planned(self) -> int:
        return sum(task.attempts for task in self.tasks)

    def slots(self) -> Iterator[Slot]:
        """Yield the planned attempts round by round, so that a run that is cut short has sampled its tasks evenly."""
        for number in range(1, max((task.attempts for task in self.tasks), default=0) + 1):
            yield from (Slot(task.id, number) for task in self.tasks if number <= task.attempts)

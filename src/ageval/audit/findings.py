"""The results of an audit."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ageval.records.models import Status
from ageval.transcript import Record

Code = Literal[
    "no_solution",
    "solution_fails",
    "flaky",
    "nothing_passes",
    "junk_passes",
    "shortcut_passes",
    "answer_leak",
    "history_leak",
]


class AuditWarning(Record):
    message: str
    fix: str


class Finding(Record):
    code: Code
    message: str
    fix: str


class AuditAttempt(Record):
    """One attempt that the audit made."""

    probe: str
    status: Status
    reason: str


@dataclass
class TaskAudit:
    task_id: str
    task_digest: str
    findings: list[Finding] = field(default_factory=list)
    unproven: list[Finding] = field(default_factory=list)
    """Faults that were neither found nor ruled out, because the evidence could not be gathered."""
    warnings: list[AuditWarning] = field(default_factory=list)
    """Worth fixing or knowing, but they give no way to an unearned score."""
    attempts: list[AuditAttempt] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        return not (self.findings or self.unproven)

    def add_finding(self, code: Code, message: str, fix: str) -> None:
        self.findings.append(Finding(code=code, message=message, fix=fix))

    def add_unproven(self, code: Code, message: str, fix: str) -> None:
        """Note what could not be checked. One obstacle tends to stop many attempts, so each fix is listed once."""
        if not any(finding.fix == fix for finding in self.unproven):
            self.unproven.append(Finding(code=code, message=message, fix=fix))

    def warn(self, message: str, fix: str) -> None:
        if not any(warning.fix == fix for warning in self.warnings):
            self.warnings.append(AuditWarning(message=message, fix=fix))

    def to_json(self) -> dict[str, Any]:
        lists = ("findings", "unproven", "warnings", "attempts")
        rows = {name: [row.model_dump() for row in getattr(self, name)] for name in lists}
        return {"task_id": self.task_id, "task_digest": self.task_digest, "sound": self.sound, **rows}


@dataclass(frozen=True)
class Audit:
    dataset_id: str
    environment: str
    tasks: list[TaskAudit]

    @property
    def sound(self) -> bool:
        return all(task.sound for task in self.tasks)

    def to_json(self) -> dict[str, Any]:
        tasks = [task.to_json() for task in self.tasks]
        return {"dataset_id": self.dataset_id, "environment": self.environment, "sound": self.sound, "tasks": tasks}

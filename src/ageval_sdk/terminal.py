"""How `run.py` says that it ended."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RunTerminal:
    """A note in the record. The verdict is the evaluator's alone."""

    kind: str
    reason: str

    @classmethod
    def completed(cls, reason: str = "ok") -> RunTerminal:
        return cls("completed", reason)

    @classmethod
    def failed(cls, reason: str) -> RunTerminal:
        return cls("failed", reason)

    def to_dict(self) -> dict[str, str]:
        return {"kind": self.kind, "reason": self.reason}

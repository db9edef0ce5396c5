"""What `yama --json` prints. Runs wait in a temporary file, so that memory does not grow with their number."""

from __future__ import annotations

from collections import defaultdict
from typing import IO, BinaryIO, NamedTuple

from ageval.records.models import Attempt
from ageval.runs.cases.artifacts import indented_json
from ageval.runs.cases.selection import PluginCase
from ageval.runs.cases.shapes import RunShape, usage_json
from ageval.stats.summary import RunSummary


class _Spooled(NamedTuple):
    offset: int
    length: int
    request_ms: float


class Printout:
    def __init__(self, spool: IO[bytes], *, has_artifacts: bool) -> None:
        self._spool = spool
        self._has_artifacts = has_artifacts
        self._cases: dict[str, PluginCase] = {}
        self._runs: defaultdict[str, dict[int, _Spooled]] = defaultdict(dict)

    def add(self, each: PluginCase, attempt: Attempt) -> None:
        run = RunShape(each, attempt).run(whole_requests=True, has_artifacts=self._has_artifacts)
        # Nested as deep as it will be printed, which costs less than indenting it afterwards.
        content = indented_json([[[run]]])[len(b"[\n  [\n    [\n") : -len(b"\n    ]\n  ]\n]")]
        self._cases[each.id] = each
        self._runs[each.id][attempt.result.number] = _Spooled(
            self._spool.tell(), len(content), run["request_duration_ms"]
        )
        self._spool.write(content)

    def write(self, summary: RunSummary, out: BinaryIO) -> None:
        """Leaves out the cases that never ran."""
        separator = b"[\n"
        for task in summary.tasks:
            if not (runs := self._runs.get(task.id)):
                continue
            case = self._cases[task.id].case
            fields = {
                "case_key": case.key,
                "description": case.spec.description or None,
                "passed": task.status == "PASS",
                "status": task.status.lower() if task.status in ("PASS", "FAIL") else "error",
                "pass_rate": task.pass_rate.value,
                "usage": usage_json(task.usage),
                "request_duration_ms": round(sum(run.request_ms for run in runs.values()), 3),
                "suite_run_id": summary.run_id if self._has_artifacts else None,
            }
            out.write(separator + indented_json([fields])[len(b"[\n") : -len(b"\n  }\n]")] + b',\n    "runs": [')
            for position, (_, run) in enumerate(sorted(runs.items())):
                self._spool.seek(run.offset)
                out.write(b",\n" if position else b"\n")
                out.write(self._spool.read(run.length))
            out.write(b"\n    ]\n  }")
            separator = b",\n"
        out.write(b"[]\n" if separator == b"[\n" else b"\n]\n")
        out.flush()

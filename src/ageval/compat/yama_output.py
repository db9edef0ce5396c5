"""What `yama` writes beside the record: a folder of readable files for each attempt, and its JSON on stdout."""

from __future__ import annotations

import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import yaml

from ageval.attempt.plan import TaskPlan, attempt_folder_name
from ageval.compat.yama_json import CaseRunJson, artifacts_folder, resolved_case, skills_json, usage_json
from ageval.errors import RunStopped
from ageval.files import remove_tree
from ageval.records.models import Attempt, now
from ageval.secrets import json_bytes, redact
from ageval.sources.plugin import PluginTask
from ageval.stats.summary import RunSummary

_Dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def write_artifacts(task: PluginTask, plan: TaskPlan, attempt: Attempt) -> None:
    folder = artifacts_folder(task) / attempt_folder_name(attempt.result.number)
    try:
        remove_tree(folder)
        (folder / "requests").mkdir(parents=True)
        _write(task, plan, attempt, folder)
    except OSError as error:
        fix = "free some disk space, choose another --result-dir, or run with --no-artifacts"
        raise RunStopped(f"cannot write the artifacts in {folder}: {error.strerror or error}", fix) from error


def _write(task: PluginTask, plan: TaskPlan, attempt: Attempt, folder: Path) -> None:
    case, run = task.case, CaseRunJson(task, plan, attempt).run(whole_requests=False, has_artifacts=True)
    extras = {"generated_at": now().isoformat()}
    if run["error"] and attempt.details.case:
        extras["traceback"] = attempt.details.case.traceback or run["error"]
    documents = {
        "result.json": run | extras,
        "transcript.json": run["steps"],
        "mock-events.json": run["mock_events"],
        "mock-state.json": run["mock_state"],
        "hard-checks.json": {step["step_id"]: step["hard_checks"] for step in run["steps"]},
        "judge-result.json": {step["step_id"]: step["judge_result"] for step in run["steps"]},
        "loaded-skills.json": skills_json(case),
        "fixtures.json": [
            _copy_attachment(part, folder) for part in {part["sha256"]: part for part in case.attachments()}.values()
        ],
        **{f"requests/request-{number:03}.json": request for number, request in enumerate(run["requests"], 1)},
    }
    for name, document in documents.items():
        (folder / name).write_bytes(json_bytes(document, indent=True) + b"\n")
    written = yaml.dump(resolved_case(case, plan.attempts[0]), Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    for name, text in (("case.resolved.yaml", written), ("rendered-system-prompt.txt", case.opening()[0].text)):
        (folder / name).write_bytes(redact(text).encode(errors="replace"))


def _copy_attachment(attachment: dict[str, Any], folder: Path) -> dict[str, Any]:
    name = re.sub(r"[/\0]", "-", attachment["filename"])[-60:]
    copy = folder / "fixtures" / f"{attachment['sha256'][:12]}-{name}"
    copy.parent.mkdir(exist_ok=True)
    shutil.copyfile(attachment["fixture"], copy)
    return attachment | {"materialized_path": str(copy)}


class _Spooled(NamedTuple):
    offset: int
    length: int
    request_ms: float


class JsonPrintout:
    """What `yama --json` prints. Attempts wait in a temporary file, so that memory does not grow with their number."""

    def __init__(self, spool: IO[bytes], *, has_artifacts: bool) -> None:
        self._spool = spool
        self._has_artifacts = has_artifacts
        self._cases: dict[str, PluginTask] = {}
        self._runs: defaultdict[str, dict[int, _Spooled]] = defaultdict(dict)

    def add(self, task: PluginTask, plan: TaskPlan, attempt: Attempt) -> None:
        run = CaseRunJson(task, plan, attempt).run(whole_requests=True, has_artifacts=self._has_artifacts)
        # Nested as deep as it will be printed, which costs less than indenting it afterwards.
        content = json_bytes([[[run]]], indent=True)[len(b"[\n  [\n    [\n") : -len(b"\n    ]\n  ]\n]")]
        self._cases[task.id] = task
        self._runs[task.id][attempt.result.number] = _Spooled(
            self._spool.tell(), len(content), run["request_duration_ms"]
        )
        self._spool.write(content)

    def write(self, summary: RunSummary, out: BinaryIO) -> None:
        """Write the JSON, leaving out the cases that never ran."""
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
            out.write(
                separator + json_bytes([fields], indent=True)[len(b"[\n") : -len(b"\n  }\n]")] + b',\n    "runs": ['
            )
            for position, (_, run) in enumerate(sorted(runs.items())):
                self._spool.seek(run.offset)
                out.write(b",\n" if position else b"\n")
                out.write(self._spool.read(run.length))
            out.write(b"\n    ]\n  }")
            separator = b",\n"
        out.write(b"[]\n" if separator == b"[\n" else b"\n]\n")
        out.flush()

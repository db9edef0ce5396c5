"""The folder of readable files that each run of a case leaves, beside the record."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

import orjson
import yaml

from ageval.errors import RunStopped
from ageval.files import remove_tree
from ageval.records.models import Attempt, now
from ageval.runs.cases.resolved import resolved, skills_json
from ageval.runs.cases.selection import PluginCase, run_folder
from ageval.runs.cases.shapes import RunShape
from ageval.secrets import redact, redact_json

_Dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def indented_json(document: object) -> bytes:
    """With secrets masked."""
    try:
        content = orjson.dumps(document, option=orjson.OPT_INDENT_2)
    except TypeError:  # Lone surrogates and whole numbers past 64 bits.
        content = json.dumps(document, ensure_ascii=False, indent=2).encode(errors="replace")
    return redact_json(content)


def remove_old_runs(folder: Path) -> None:
    """Only the runs: `--result-dir` may name a folder that holds other things too."""
    for run in folder.glob("run-[0-9][0-9][0-9]*"):
        remove_tree(run)


def write_artifacts(each: PluginCase, attempt: Attempt) -> None:
    folder = each.artifacts / run_folder(attempt.result.number)
    try:
        remove_tree(folder)
        (folder / "requests").mkdir(parents=True)
        _write(each, attempt, folder)
    except OSError as error:
        fix = "free some disk space, choose another --result-dir, or run with --no-artifacts"
        raise RunStopped(f"cannot write the artifacts in {folder}: {error.strerror or error}", fix) from error


def _write(each: PluginCase, attempt: Attempt, folder: Path) -> None:
    case, run = each.case, RunShape(each, attempt).run(whole_requests=False, has_artifacts=True)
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
            _kept(part, folder) for part in {part["sha256"]: part for part in case.attachments()}.values()
        ],
        **{f"requests/request-{number:03}.json": request for number, request in enumerate(run["requests"], 1)},
    }
    for name, document in documents.items():
        (folder / name).write_bytes(indented_json(document) + b"\n")
    written = yaml.dump(resolved(case), Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    for name, text in (("case.resolved.yaml", written), ("rendered-system-prompt.txt", case.opening()[0].text)):
        (folder / name).write_bytes(redact(text).encode(errors="replace"))


def _kept(attachment: dict[str, Any], folder: Path) -> dict[str, Any]:
    name = re.sub(r"[/\0]", "-", attachment["filename"])[-60:]
    copy = folder / "fixtures" / f"{attachment['sha256'][:12]}-{name}"
    copy.parent.mkdir(exist_ok=True)
    shutil.copyfile(attachment["fixture"], copy)
    return attachment | {"materialized_path": str(copy)}

"""Runs case files as tests. A test makes all of a case's attempts, and applies the case's threshold."""

import fcntl
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ageval.documents.warnings import collected_warnings
from ageval.errors import AgentFailure, AttemptError, InputError, Location, RunStopped
from ageval.pytest_plugin.agent import conversation_text, run_in_background, shortened
from ageval.pytest_plugin.repeats import ATTEMPT
from ageval.records.models import Attempt, RunHeader
from ageval.records.store import RunStore
from ageval.report.attempt_view import check_rows_of
from ageval.report.formatting import printable, score_of
from ageval.request import RunRequest
from ageval.runs.execute import Observer, UnsavedRun
from ageval.runs.run import Arm, RunListener, start_run
from ageval.sources.planner import Planner
from ageval.sources.plugin import PluginSource
from ageval.stats.summary import TaskSummary, summarize

RUNS_AT_ONCE = 3
_CASE_FILES = pytest.StashKey[dict[Path, set[Path] | None]]()


class CaseItem(pytest.Item):
    def __init__(self, *, request: RunRequest, **node: Any) -> None:
        super().__init__(**node)
        self.request = request

    def runtest(self) -> None:
        with self.path.open("rb") as case_file:
            # A case has one set of workspaces, so its attempts take turns across xdist's workers.
            fcntl.flock(case_file, fcntl.LOCK_EX)
            task, attempts = run_in_background(_run(self.request))
        if task.status == "PASS":
            return
        lines = [f"runs passed: {score_of(task)}"] if task.planned > 1 else []
        not_passed = [attempt for attempt in attempts if attempt.result.status != "PASS"]
        for attempt in sorted(not_passed, key=lambda attempt: attempt.result.number):
            run = f"run {attempt.result.number}"
            lines.append(f"{run}: {_failure_text(attempt)}")
            conversation = conversation_text(attempt.details.transcript.messages)
            self.add_report_section("call", f"ageval conversation of {run}", conversation)
        text = "\n".join(lines)
        raise AgentFailure(text) if task.failed else AttemptError("case_error", text)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if excinfo.errisinstance((AgentFailure, AttemptError, InputError, RunStopped)):
            return printable(str(excinfo.value))
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"case {self.name}"


class CaseFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        model, base_url = (os.environ.get(name) or None for name in ("AGEVAL_INTEG_MODEL", "AGEVAL_INTEG_BASE_URL"))
        request = RunRequest(
            dataset=str(self.path), loader="plugin", model=model, base_url=model and base_url, concurrency=RUNS_AT_ONCE
        )
        try:
            with collected_warnings() as in_other_files:
                planner = Planner(request)
                planner.attempt_configs()
        except InputError as error:
            raise self.CollectError(printable(str(error))) from None
        for problem in (*planner.definitions[0].warnings, *in_other_files):
            at = problem.at or Location(self.path)
            warnings.warn_explicit(f"{problem.cause}; {problem.fix}", UserWarning, str(at.path), at.line or 1)
        attempts = self.config.getoption("ageval_repeat")
        for number in range(1, (attempts or 1) + 1):
            name = f"{self.path.stem}[attempt{number}]" if attempts else self.path.stem
            item = CaseItem.from_parent(self, name=name, request=request)
            item.stash[ATTEMPT] = number
            yield item


def collect_case(path: Path, parent: pytest.Collector, *, named: bool) -> CaseFile | None:
    """Collect a case. Tool schemas and scripts are YAML too, so a file that was not `named` must fit the globs."""
    root = next(folder for folder in path.parents if folder.name == "__evals__").parent.resolve()
    known = parent.config.stash.setdefault(_CASE_FILES, {})
    if root not in known:
        known[root] = _case_files_of(root)
    cases = known[root]
    if not (named or ("cases" in path.parts if cases is None else path.resolve() in cases)):
        return None
    return CaseFile.from_parent(parent, path=path)


def _case_files_of(root: Path) -> set[Path] | None:
    """Return the plugin's case files, or None if the plugin has a mistake, which loading a case will report."""
    try:
        return {path.resolve() for _, path in PluginSource(root).case_files.values()}
    except InputError:
        return None


def _failure_text(attempt: Attempt) -> str:
    lines = [attempt.result.reason]
    for row in (row for row in check_rows_of(attempt.details) if row.status in ("FAIL", "ERROR")):
        lines.append(f"  {row.group}: {row.title}")
        lines += [shortened(f"    {label}: {note}") for label, note in row.notes.items()]
    if attempt.details.case and attempt.details.case.traceback:
        lines.append(attempt.details.case.traceback)
    return "\n".join(lines)


class _KeptInMemory(RunListener):
    def __init__(self) -> None:
        self.attempts: list[Attempt] = []

    def create_store(self, folder: Path, header: RunHeader) -> RunStore:
        return UnsavedRun(folder, header)

    def attempt_made(self, arm: Arm, attempt: Attempt) -> None:
        self.attempts.append(attempt)


async def _run(request: RunRequest) -> tuple[TaskSummary, list[Attempt]]:
    [store] = await start_run(request, Observer(), kept := _KeptInMemory())
    return summarize(store.header, store.results()).tasks[0], kept.attempts

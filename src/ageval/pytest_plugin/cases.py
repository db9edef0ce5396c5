"""Case files as tests. One test plays all of a case's runs, and holds them to the case's own bar."""

from __future__ import annotations

import fcntl
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ageval.case.plugins import YamaProject
from ageval.errors import AgentFailure, AttemptError, InputError, RunStopped
from ageval.pytest_plugin import background
from ageval.pytest_plugin.repeats import ATTEMPT
from ageval.pytest_plugin.telling import conversation_text, failure_text
from ageval.records.models import Attempt
from ageval.report.formatting import printable, score_of
from ageval.runs.case_suite import CaseSuite
from ageval.runs.cases.selection import CaseOptions, select
from ageval.runs.cases.unrecorded import run_unrecorded
from ageval.runs.scheduler import Observer
from ageval.stats.summary import TaskSummary

RUNS_AT_ONCE = 3
_PLUGINS = pytest.StashKey[dict[Path, tuple[CaseOptions, set[Path] | None]]]()


def collect_case(path: Path, parent: pytest.Collector, *, named: bool) -> CaseFile | None:
    """Tool schemas and scripts are YAML too, so a file that was not `named` must fit its plugin's globs."""
    root = next(folder for folder in path.parents if folder.name == "__evals__").parent.resolve()
    plugins = parent.config.stash.setdefault(_PLUGINS, {})
    if root not in plugins:
        plugins[root] = _plugin_at(root)
    options, cases = plugins[root]
    is_case = "cases" in path.parts if cases is None else path.resolve() in cases
    if not (named or is_case):
        return None
    return CaseFile.from_parent(parent, path=path, options=options.model_copy(update={"paths": (path,)}))


def _plugin_at(root: Path) -> tuple[CaseOptions, set[Path] | None]:
    """How to select the plugin, and its cases. Those are None if it is faulty, which loading a case will report."""
    model, base_url = (os.environ.get(name) or None for name in ("AGEVAL_INTEG_MODEL", "AGEVAL_INTEG_BASE_URL"))
    options = CaseOptions(folder=root, plugin_root=root, model=model, base_url=base_url if model else None)
    try:
        workspace = YamaProject.around(root)
        tables = workspace.file.plugins
        if declared := [name for name in tables if (workspace.root / tables[name].path).resolve() == root][:1]:
            options = options.model_copy(update={"plugin_root": None, "plugins": tuple(declared)})
        plugin = workspace.plugins_named(declared)[0] if declared else workspace.plugin_at(root)
    except InputError:
        return options, None
    return options, {path.resolve() for path in plugin.case_files}


class CaseFile(pytest.File):
    def __init__(self, *, options: CaseOptions, **node: Any) -> None:
        super().__init__(**node)
        self.options = options

    def collect(self) -> Iterator[CaseItem]:
        try:
            [each] = select(self.options).cases
        except InputError as error:
            raise self.CollectError(printable(str(error))) from None
        for problem in each.case.warnings:
            line = (problem.at and problem.at.line) or 1
            warnings.warn_explicit(f"{problem.cause}; {problem.fix}", UserWarning, str(self.path), line)
        attempts = self.config.getoption("ageval_repeat")
        for number in range(1, (attempts or 1) + 1):
            name = f"{self.path.stem}[attempt{number}]" if attempts else self.path.stem
            item = CaseItem.from_parent(self, name=name, options=self.options)
            item.stash[ATTEMPT] = number
            yield item


class CaseItem(pytest.Item):
    def __init__(self, *, options: CaseOptions, **node: Any) -> None:
        super().__init__(**node)
        self.options = options

    def runtest(self) -> None:
        suite = CaseSuite(self.options)
        with self.path.open("rb") as case_file:
            # A case has one set of workspaces, so its attempts take turns across xdist's workers.
            fcntl.flock(case_file, fcntl.LOCK_EX)
            task, attempts = background.finish(_play(suite))
        if task.status == "PASS":
            return
        lines = [f"runs passed: {score_of(task)}"] if task.planned > 1 else []
        for attempt in (each for each in attempts if each.result.status != "PASS"):
            run = f"run {attempt.result.number}"
            lines.append(f"{run}: {failure_text(attempt)}")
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


async def _play(suite: CaseSuite) -> tuple[TaskSummary, list[Attempt]]:
    attempts: list[Attempt] = []
    suite.listeners.append(lambda _, attempt: attempts.append(attempt))
    try:
        summary = await run_unrecorded(
            suite, concurrency=RUNS_AT_ONCE, observer=Observer(), budget=None, min_pass_rate=None
        )
    finally:
        await suite.close()
    return summary.tasks[0], sorted(attempts, key=lambda attempt: attempt.result.number)

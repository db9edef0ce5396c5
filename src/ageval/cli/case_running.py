"""Loading and running a plugin's cases for `yama`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ageval.cli.exits import MOST_PROBLEMS_SHOWN
from ageval.cli.running import watch
from ageval.errors import InputError
from ageval.progress import reporter
from ageval.records.store import RunStore
from ageval.report.live import live_display
from ageval.runs.case_suite import CaseSuite
from ageval.runs.cases.artifacts import remove_old_runs, write_artifacts
from ageval.runs.cases.selection import CaseOptions
from ageval.runs.cases.unrecorded import run_unrecorded
from ageval.runs.lifecycle import require_models, resume_run, run_suite
from ageval.runs.scheduler import Observer
from ageval.stats.summary import RunSummary


@dataclass(frozen=True)
class CaseRunner:
    """Holds the options that change how cases are run, but not their verdicts."""

    cases_at_once: int
    runs_at_once: int
    min_pass_rate: float | None
    budget: float | None
    retry_errors: bool
    keep: bool
    """Whether the artifacts and the record stay."""

    def load(self, chosen: CaseOptions, *, has_summary: bool = True) -> CaseSuite:
        with live_display():
            suite = CaseSuite(chosen, cases_at_once=self.cases_at_once)
            # The summary has them too, but it comes after the model is paid for.
            if suite.live_models() or not has_summary:
                warn(suite.warnings)
        return suite

    def run(self, suite: CaseSuite, folder: Path | None, earlier: RunStore | None = None) -> RunStore:
        """The record goes to `folder`, or else to its usual place. `earlier` is a run to resume."""

        async def work(observer: Observer) -> RunStore:
            concurrency, budget = self._concurrency(suite), self.budget
            if earlier:
                return await resume_run(
                    earlier,
                    suite,
                    concurrency=concurrency,
                    observer=observer,
                    budget=budget,
                    retry_errors=self.retry_errors,
                )
            self._clear_earlier_runs(suite)
            return await run_suite(
                suite,
                concurrency=concurrency,
                observer=observer,
                budget=budget,
                min_pass_rate=self.min_pass_rate,
                slots=suite.pacing.slots(),
                folder=folder,
            )

        if self.keep:
            suite.listeners.append(write_artifacts)
        with _stdout_kept_clean():
            store = watch(work)
        if store.header.status == "finished" and (problem := suite.unused_responses()):
            store.update(status="stopped", stop_reason=problem.cause)
            raise InputError(problem)
        return store

    def run_without_record(self, suite: CaseSuite) -> RunSummary:
        async def work(observer: Observer) -> RunSummary:
            self._clear_earlier_runs(suite)
            limits = {"budget": self.budget, "min_pass_rate": self.min_pass_rate}
            return await run_unrecorded(suite, concurrency=self._concurrency(suite), observer=observer, **limits)

        with _stdout_kept_clean():
            summary = watch(work)
        if problem := suite.unused_responses():
            raise InputError(problem)
        return summary

    def _concurrency(self, suite: CaseSuite) -> int:
        return 1 if suite.shared_script else self.runs_at_once

    def _clear_earlier_runs(self, suite: CaseSuite) -> None:
        # A run that is about to be refused must not cost the user the last one's artifacts.
        require_models(suite, self.budget)
        for each in suite.cases.values():
            if each.case.uses_bash:
                remove_old_runs(each.workspaces)
            if self.keep:
                remove_old_runs(each.artifacts)


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings[:MOST_PROBLEMS_SHOWN]:
        reporter().warn(warning)
    if len(warnings) > MOST_PROBLEMS_SHOWN:
        reporter().warn(f"... and {len(warnings) - MOST_PROBLEMS_SHOWN} more")


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """What handlers and checkers print, and the programs that they start, goes to stderr."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)

"""`ageval.Run`: the public view of a stored run, which the Python interface returns and exporters are given."""

import functools
from collections.abc import Iterator
from pathlib import Path

from ageval.records.models import AttemptDetails, AttemptResult, RunHeader
from ageval.records.store import RunStore
from ageval.stats.summary import RunSummary, summarize


class Run:
    """A stored run. Everything that is read from it is checked against its hashes."""

    def __init__(self, store: RunStore) -> None:
        self._store = store

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def folder(self) -> Path:
        return self._store.folder

    @property
    def header(self) -> RunHeader:
        """Return what was planned, with which set-up, and how the run ended."""
        return self._store.header

    @functools.cached_property
    def summary(self) -> RunSummary:
        return summarize(self.header, self._store.results(superseded=True))

    def results(self) -> Iterator[AttemptResult]:
        """Yield the result of each finished attempt, in the order of the plan. Of retries, only the latest."""
        return self._store.results()

    def details(self, result: AttemptResult) -> AttemptDetails:
        """Return the attempt's transcript, checks, logs and changed files."""
        return self._store.details(result)

    def write_report(self, path: str | Path) -> None:
        """Write a self-contained HTML report."""
        from ageval.report.html import write_report

        write_report(self._store, Path(path))

    def __repr__(self) -> str:
        counts = self.summary
        unfinished = f", {counts.unfinished} unfinished" if counts.unfinished else ""
        return f"<Run {self.id}: {counts.passed} of {counts.planned} passed, {counts.errors} errors{unfinished}>"


def store_behind(run: Run) -> RunStore:
    """Return a run's store, for built-in formats that need attachments or earlier tries. This is not public."""
    return run._store

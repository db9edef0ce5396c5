"""What a command that made a run prints and writes at its end."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageval.cli import options
from ageval.cli.exits import BROKEN
from ageval.cli.printing import json_pieces, print_pieces
from ageval.errors import InputError, Location
from ageval.records.store import RunStore
from ageval.report.exports import write_file
from ageval.report.terminal import print_comparison, print_summary
from ageval.stats.run_json import run_json
from ageval.stats.summary import RunSummary


@dataclass(frozen=True)
class Output:
    """With `as_json`, stdout holds only JSON, and what is meant for people goes to stderr."""

    as_json: bool
    report: str | None = None
    junit: Path | None = None
    result_file: Path | None = None

    def __post_init__(self) -> None:
        for path in (self.report, self.junit, self.result_file):
            if path is not None and path != options.DEFAULT_REPORT:
                _require_writable(Path(path))

    def conclude(self, store: RunStore) -> RunSummary:
        summary = self._summarize(store)
        if self.report is not None:
            from ageval.report.html import write_report

            write_report(store, path := self._report_path(store))
            announce_report(path)
        return summary

    def conclude_lift(self, baseline: RunStore, skilled: RunStore, skill: str) -> int:
        """The exit code. Both runs must have finished."""
        from ageval.stats.comparison import compare_runs

        summary, comparison = self._summarize(skilled), compare_runs(baseline, skilled)
        print_comparison(comparison, to_stderr=self.as_json)
        if self.report is not None:
            from ageval.report.html import write_comparison

            write_comparison(comparison, baseline, skilled, path := self._report_path(skilled))
            announce_report(path)
        self.emit(lambda: comparison.to_json() | {"skill": skill})
        # The baseline is expected to fail, but its errors would pass for the skill's merit.
        return BROKEN if comparison.a.errors else summary.exit_code

    def emit_run(self, store: RunStore, summary: RunSummary, **added: Any) -> None:
        self.emit(lambda: run_json(store, summary, single=_is_one_named_attempt(store)) | added)

    def emit(self, document: Callable[[], Mapping[str, object]]) -> None:
        """It is made anew for each reader, since its iterators can be read only once."""
        if self.result_file:
            write_file(self.result_file, json_pieces(document()))
        if self.as_json:
            print_pieces(json_pieces(document()))

    def _summarize(self, store: RunStore) -> RunSummary:
        summary = print_summary(store, to_stderr=self.as_json)
        if self.junit is not None:
            from ageval.report.exports.ci import write_junit

            write_junit(store, self.junit)
        return summary

    def _report_path(self, store: RunStore) -> Path:
        return store.folder / "report.html" if self.report == options.DEFAULT_REPORT else Path(str(self.report))


def announce_report(path: Path) -> None:
    print(f"report: {Location(path)}", file=sys.stderr)


def _require_writable(path: Path) -> None:
    """A mistyped path should show before the run is paid for."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if path.is_dir() or not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise InputError.of("no file can be written here", fix="name a file in a writable folder", at=Location(path))


def _is_one_named_attempt(store: RunStore) -> bool:
    """Whether the run asked for one attempt at one task, by the task's name or its folder."""
    header = store.header
    by_name = list(header.options.get("tasks", ())) == [header.tasks[0].id]
    by_folder = header.source.kind == "harbor" and Path(header.source.path).name == header.tasks[0].id
    return header.planned == 1 and (by_name or by_folder)

"""The stored runs, a row each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ageval.errors import InputError, abbreviated_list
from ageval.records.store import RunStore
from ageval.report.overview import Overview
from ageval.report.phrases import MAX_NAMES_LISTED, interval_of, model_of, score_of
from ageval.report.screen import Screen, Span, Styled, shorten, status
from ageval.report.words import percent
from ageval.stats.summary import Counts


@dataclass(frozen=True)
class ListedRun:
    """One row in the list of stored runs."""

    folder: Path
    verdict: str
    source: str = ""
    model: str = ""
    started_at: datetime | None = None
    summary: Counts | None = None
    problem: str | None = None
    """Why there is no summary. A damaged run is listed as such, and never with figures."""

    @classmethod
    def read(cls, folder: Path) -> ListedRun:
        try:
            overview = Overview(RunStore.open(folder))
        except InputError as error:
            return cls(folder, "DAMAGED", problem=str(error))
        header = overview.header
        model = abbreviated_list((model_of(task.setup) or task.setup.agent for task in header.tasks), MAX_NAMES_LISTED)
        counts = Counts(**{name: getattr(overview.summary, name) for name in Counts.model_fields})
        return cls(folder, overview.verdict, header.source.name, model, header.started_at, counts)

    @property
    def id(self) -> str:
        return self.folder.name

    def to_json(self) -> dict[str, Any]:
        listed = {"id": self.id, "folder": str(self.folder), "verdict": self.verdict}
        if self.summary is None:
            return listed | {"problem": self.problem}
        about = {"source": self.source, "model": self.model, "started_at": self.started_at}
        return listed | about | self.summary.model_dump(mode="json")


def newest_first(runs: Iterable[ListedRun]) -> list[ListedRun]:
    return sorted(runs, key=lambda run: run.started_at or datetime.min.replace(tzinfo=UTC), reverse=True)


def print_runs(runs: list[ListedRun], *, left_out: int) -> None:
    screen = Screen()
    if not runs:
        screen.paragraph("No run is stored here. `ageval run` makes one of a dataset, and `yama` of a plugin.")
    rows: list[list[Span]] = []
    for run in runs:
        summary = run.summary
        figures = f"{percent(summary.pass_rate.value)}: {score_of(summary)}" if summary else ""
        rows.append([Styled(run.id, "bold"), status(run.verdict), run.source, figures])
    for run, line in zip(runs, screen.aligned(rows, elastic=2), strict=True):
        screen.line(*line)
        indent = " " * (len(run.id) + 2)
        if run.summary and run.started_at:
            interval = f"interval {interval_of(run.summary.pass_rate)}"
            about = f"{run.started_at.astimezone():%Y-%m-%d %H:%M}, {interval}, {run.model}"
            screen.line(indent, Styled(shorten(about, screen.width - len(indent)), "dim"))
        else:
            screen.paragraph(run.problem or "", lead=indent, style="dim")
    if left_out:
        screen.line(Styled(f"... and {left_out:,} older; --all lists them", "dim"))

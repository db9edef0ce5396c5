"""What the templates are given: a run with its grid of attempts, and one attempt in full."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from ageval.records.attempt import AttemptResult
from ageval.records.run import PlannedTask, RunHeader, Slot
from ageval.records.store import RunStore
from ageval.report import charts
from ageval.report.commands import rerun_command
from ageval.report.excerpts import ExcerptLimits, Excerpts
from ageval.report.findings import check_rows_of
from ageval.report.overview import FailureGroup, Overview
from ageval.report.phrases import UsedEnvironment, brief_reason_of, figures_of, model_of, reason_of
from ageval.report.words import duration, money, short_digest
from ageval.stats.summary import TaskSummary


class Cell(NamedTuple):
    status: str
    reason: str = ""
    seconds: float = 0.0
    cost_usd: float | None = None


UNFINISHED = Cell("UNFINISHED")


class Row(NamedTuple):
    task: TaskSummary
    key: str
    """The task's id quoted for a link."""
    description: str
    cells: list[Cell]
    failure: FailureGroup | None
    """The most common reason for not passing."""


class RunView:
    """The values for a run's page. It keeps one small cell for each attempt, and reads no conversation."""

    def __init__(self, store: RunStore) -> None:
        self.header = store.header
        self._cells: defaultdict[str, dict[int, Cell]] = defaultdict(dict)
        self.overview = Overview(store, self._keep)
        self.summary = self.overview.summary
        self.shared_folder = _shared_folder(self.header)
        cells = [cell for row in self._cells.values() for cell in row.values()]
        self.k_chart = charts.k_chart(self.summary)
        self.time_chart = charts.histogram([(cell.seconds, cell.status) for cell in cells], duration)
        priced = [(cell.cost_usd, cell.status) for cell in cells if cell.cost_usd is not None]
        self.cost_chart = charts.histogram(priced, money)

    def rows(self) -> Iterator[Row]:
        """Yield the grid's rows, failures first. While the run is in progress they keep the plan's order."""
        descriptions = {task.id: task.description for task in self.header.tasks}
        for task in self.summary.tasks if self.header.status == "running" else self.overview.failures_first():
            cells = [self._cells[task.id].get(number, UNFINISHED) for number in range(1, task.planned + 1)]
            yield Row(task, link_key(task.id), descriptions[task.id], cells, self.overview.commonest_failure(task.id))

    def attempts_to_embed(self) -> list[Slot]:
        """Rank the finished attempts: those that did not pass first, and every task's first before any second."""
        ranked = []
        for task_id, cells in self._cells.items():
            for passed in (False, True):
                numbers = [number for number, cell in cells.items() if (cell.status == "PASS") == passed]
                ranked += [((passed, rank), Slot(task_id, number)) for rank, number in enumerate(numbers)]
        return [slot for _, slot in sorted(ranked, key=lambda pair: pair[0])]

    def _keep(self, result: AttemptResult) -> None:
        reason = "" if result.status == "PASS" else brief_reason_of(result)
        self._cells[result.task_id][result.number] = Cell(result.status, reason, result.seconds, result.usage.cost_usd)


class AttemptView(Excerpts):
    """The values for one attempt's page. Raises `InputError` if any part of its record does not match its hash."""

    def __init__(self, store: RunStore, task: PlannedTask, result: AttemptResult, limits: ExcerptLimits) -> None:
        super().__init__(limits, partial(store.attachment, result))
        self.result = result
        self.task = task
        self.details = store.load(result).details
        self.reason = reason_of(result)
        self.check_rows = list(check_rows_of(self.details, shown_reason=self.reason))
        self.rerun_command = rerun_command(store.header, task)
        self.figures = figures_of(result)

    @property
    def provenance(self) -> dict[str, str | None]:
        result, isolation = self.result, self.result.isolation
        return {
            "Model": model_of(self.task.setup),
            "Environment": str(UsedEnvironment.of(isolation)) if isolation else None,
            "Scoring saw": "the whole workspace" if isolation and isolation.workspace_crossed else None,
            "Image": short_digest(isolation.image_id or "") if isolation else None,
            "Task": short_digest(result.task_digest),
            "Outputs": short_digest(result.outputs_digest or ""),
            "Started": f"{result.started_at:%Y-%m-%d %H:%M:%S} UTC",
        }


def link_key(task_id: str) -> str:
    return quote(task_id, safe="")


def _shared_folder(header: RunHeader) -> str:
    """Return the folder that all case keys start with, such as `__evals__/cases/`. The grid shows it only once."""
    folders = {posixpath.dirname(task.id).lstrip("/") for task in header.tasks if header.source.kind == "plugin"}
    shared = posixpath.commonpath(list(folders)) if folders else ""
    return shared and f"{shared}/"

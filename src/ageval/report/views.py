"""What the templates are given: a run with its grid of attempts, and one attempt in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from ageval.records.attempt import AttemptResult
from ageval.records.run import PlannedTask, Slot
from ageval.records.store import RunStore
from ageval.report import charts
from ageval.report.commands import rerun_command
from ageval.report.findings import findings_of
from ageval.report.overview import LONGEST_REASON, Overview, Place, Setback, figures_of, model_of, reason_of
from ageval.report.pictures import picture_in
from ageval.report.turns import Turn, turns_of
from ageval.report.words import duration, money, short_digest
from ageval.stats.summary import TaskSummary
from ageval.transcript import Conversation

_DIFF_KINDS = {"+": "added", "-": "removed", "@": "hunk"}


class Cell(NamedTuple):
    status: str
    reason: str = ""
    seconds: float = 0.0
    cost_usd: float | None = None


UNFINISHED = Cell("UNFINISHED")


class Row(NamedTuple):
    task: TaskSummary
    key: str
    """The task's id as it stands in a link."""
    description: str
    cells: list[Cell]
    setback: Setback | None
    """The commonest."""


class RunView:
    """Keeps one small cell for each attempt, and reads no conversation."""

    def __init__(self, store: RunStore) -> None:
        self.header = store.header
        self._cells: defaultdict[str, dict[int, Cell]] = defaultdict(dict)
        self.overview = Overview(store, self._keep)
        self.summary = self.overview.summary
        cells = [cell for row in self._cells.values() for cell in row.values()]
        self.k_chart = charts.k_chart(self.summary)
        self.time_chart = charts.histogram([(cell.seconds, cell.status) for cell in cells], duration)
        priced = [(cell.cost_usd, cell.status) for cell in cells if cell.cost_usd is not None]
        self.cost_chart = charts.histogram(priced, money)

    def rows(self) -> Iterator[Row]:
        """Trouble first; but while the run goes on, rows keep their places."""
        descriptions = {task.id: task.description for task in self.header.tasks}
        for task in self.summary.tasks if self.header.status == "running" else self.overview.trouble_first():
            cells = [self._cells[task.id].get(number, UNFINISHED) for number in range(1, task.planned + 1)]
            yield Row(task, link_key(task.id), descriptions[task.id], cells, self.overview.commonest_setback(task.id))

    def most_telling(self) -> list[Slot]:
        """The finished attempts: those that did not pass first, and every task's first before any task's second."""
        ranked = []
        for task_id, cells in self._cells.items():
            for passed in (False, True):
                numbers = [number for number, cell in cells.items() if (cell.status == "PASS") == passed]
                ranked += [((passed, rank), Slot(task_id, number)) for rank, number in enumerate(numbers)]
        return [slot for _, slot in sorted(ranked, key=lambda each: each[0])]

    def _keep(self, result: AttemptResult) -> None:
        reason = "" if result.status == "PASS" else reason_of(result)[:LONGEST_REASON]
        self._cells[result.task_id][result.number] = Cell(result.status, reason, result.seconds, result.usage.cost_usd)


@dataclass(frozen=True)
class Limits:
    """How much of one attempt a page holds."""

    characters: int
    turns: int
    picture_bytes: int


IN_A_FILE = Limits(characters=20_000, turns=200, picture_bytes=2_000_000)
ON_DEMAND = Limits(characters=1_000_000, turns=5_000, picture_bytes=20_000_000)


class AttemptView:
    """Raises `InputError` if any part of the attempt's record does not match its hash."""

    def __init__(self, store: RunStore, task: PlannedTask, result: AttemptResult, limits: Limits) -> None:
        self.result = result
        self.task = task
        self.details = store.load(result).details
        self.reason = reason_of(result)
        self.findings = list(findings_of(self.details))
        self.rerun_command = rerun_command(store.header, task)
        self.figures = figures_of(result)
        self._store = store
        self._limits = limits

    @property
    def provenance(self) -> dict[str, str | None]:
        result, isolation = self.result, self.result.isolation
        return {
            "Model": model_of(self.task.setup),
            "Environment": str(Place.of(isolation)) if isolation else None,
            "Scoring saw": "the whole workspace" if isolation and isolation.workspace_crossed else None,
            "Image": short_digest(isolation.image_id or "") if isolation else None,
            "Task": short_digest(result.task_digest),
            "Outputs": short_digest(result.outputs_digest or ""),
            "Started": f"{result.started_at:%Y-%m-%d %H:%M:%S} UTC",
        }

    def diff_lines(self, diff: str) -> list[tuple[str, str]]:
        """Each line with its kind, less the two that only repeat the file's name."""
        lines = self.clip(diff).removesuffix("\n").split("\n")
        named = [line[:4] for line in lines[:2]] == ["--- ", "+++ "]
        return [(_DIFF_KINDS.get(line[:1], ""), line.removesuffix("\r")) for line in lines[2 if named else 0 :]]

    def clip(self, text: str) -> str:
        half = self._limits.characters // 2
        if len(text) <= self._limits.characters:
            return text
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out of this page]\n{text[-half:]}"

    def turns(self, conversation: Conversation) -> list[Turn | int]:
        """A number stands for that many turns left out."""
        turns, half = turns_of(conversation.messages), self._limits.turns // 2
        return [*turns] if len(turns) <= self._limits.turns else [*turns[:half], len(turns) - 2 * half, *turns[-half:]]

    def picture_url(self, part: dict[str, Any]) -> str | None:
        picture = picture_in(part, self._store, self.result)
        return picture.data_url if picture and len(picture.content) <= self._limits.picture_bytes else None


def link_key(task_id: str) -> str:
    return quote(task_id, safe="")

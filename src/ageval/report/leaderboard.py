"""The leaderboard of several runs: what every format shows of it, and how it looks in the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ageval.errors import abbreviated_list
from ageval.records.models import RunHeader
from ageval.records.store import RunStore
from ageval.report.formatting import MAX_NAMES_LISTED, count, model_of, money, one_line, percent, with_interval
from ageval.report.overview import Overview
from ageval.report.screen import Screen, Span, Styled, cells
from ageval.stats.intervals import Estimate, pass_rate
from ageval.stats.summary import RunSummary, TaskSummary

MAX_ROWS_SHOWN = 20
TIES = "Runs share a rank where the data cannot tell them apart."


@dataclass(frozen=True)
class Entry:
    """One run on a leaderboard."""

    store: RunStore
    overview: Overview
    summary: RunSummary
    """Its figures over the tasks that all the runs have."""
    letter: str
    """Stands for the run where its label would not fit."""
    label: str
    rank: int
    tied: bool

    @property
    def place(self) -> str:
        return f"{self.rank}{'=' * self.tied}"

    @property
    def cost_per_attempt(self) -> float | None:
        total, finished = self.summary.usage.cost_usd, self.summary.planned - self.summary.unfinished
        return total / finished if total is not None and finished else None

    @property
    def seconds_per_attempt(self) -> float:
        return self.summary.seconds / max(self.summary.planned - self.summary.unfinished, 1)

    @property
    def reused(self) -> int:
        return sum(self.overview.reused[task.id] for task in self.summary.tasks)

    @property
    def tally(self) -> str:
        return _tally(self.summary, " of ", self.reused)


class TaskResult(NamedTuple):
    """How one run did at one task."""

    entry: Entry
    summary: TaskSummary

    @property
    def reused(self) -> int:
        return self.entry.overview.reused[self.summary.id]

    @property
    def text(self) -> str:
        return _tally(self.summary, "/", self.reused)

    @property
    def marks(self) -> str:
        return "!" * bool(self.summary.errors or self.summary.unfinished) + "*" * bool(self.reused)


class Slice(NamedTuple):
    """The tasks that share a tag, and each run's pass rate on them."""

    tag: str
    n_tasks: int
    rates: list[Estimate]


class Leaderboard:
    """Ranks runs on the tasks that they share. Raises `InputError` if they cannot be compared."""

    def __init__(self, stores: Sequence[RunStore], *, allow_changed: bool = False) -> None:
        from ageval.stats.comparison import compare_runs

        summaries = [compare_runs(stores[0], store, allow_changed=allow_changed).b for store in stores]
        ranks = [
            1 + sum(compare_runs(store, other, allow_changed=True).verdict == "better" for other in stores)
            for store in stores
        ]
        labels = _labels([store.header for store in stores])
        order = sorted(range(len(stores)), key=lambda i: (ranks[i], -summaries[i].pass_rate.value))
        self.entries = [
            Entry(
                stores[i], Overview(stores[i]), summaries[i], _letter(n), labels[i], ranks[i], ranks.count(ranks[i]) > 1
            )
            for n, i in enumerate(order)
        ]
        self._notes: Sequence[str] = ()
        self.source = abbreviated_list((store.header.source.name for store in stores), MAX_NAMES_LISTED)
        self.noun = self.entries[0].overview.noun
        self.scope = f"{count(len(self.entries), 'run')} on {count(len(self.entries[0].summary.tasks), self.noun)}"

    @property
    def headline(self) -> str:
        first = [entry for entry in self.entries if entry.rank == 1]
        if len(first) == len(self.entries):
            return f"These {self.noun}s cannot tell the {len(first)} runs apart."
        if len(first) == 1:
            return f"{first[0].label} ranks first on these {self.noun}s."
        return f"{len(first)} of the {len(self.entries)} runs tie for first place on these {self.noun}s."

    def rows(self) -> list[list[TaskResult]]:
        """Return each task's results, starting with the task on which the runs differ most."""
        by_task = defaultdict(list)
        for entry in self.entries:
            for task in entry.summary.tasks:
                by_task[task.id].append(TaskResult(entry, task))

        def interest(row: list[TaskResult]) -> tuple[float, float]:
            rates = [result.summary.pass_rate.value for result in row]
            return round(min(rates) - max(rates), 9), sum(rates)

        return sorted(by_task.values(), key=interest)

    def slices(self) -> list[Slice]:
        """Group the tasks by tag. A tag from any run counts for all, so that every run has the same tasks in it."""
        tagged, shared = defaultdict(set), {task.id for task in self.entries[0].summary.tasks}
        for task in (task for entry in self.entries for task in entry.store.header.tasks if task.id in shared):
            for tag in task.tags:
                tagged[tag].add(task.id)
        return [
            Slice(tag, len(ids), [pass_rate([t.tally for t in e.summary.tasks if t.id in ids]) for e in self.entries])
            for tag, ids in sorted(tagged.items(), key=lambda item: (-len(item[1]), item[0]))
        ]

    def frontier(self) -> list[Entry]:
        """Return, cheapest first, the runs that passed more than every cheaper run. An unknown cost is left out."""
        priced = (entry for entry in self.entries if entry.cost_per_attempt is not None)
        best: list[Entry] = []
        for entry in sorted(priced, key=lambda entry: (entry.cost_per_attempt, -entry.summary.pass_rate.value)):
            if not best or entry.summary.pass_rate.value > best[-1].summary.pass_rate.value:
                best.append(entry)
        return best

    def cautions(self) -> list[str]:
        """Return what limits the ranking. A caution that holds for only some runs starts with their letters."""
        letters = defaultdict(list)
        for entry in self.entries:
            for caution in entry.overview.cautions(max_warnings=0):
                letters[caution].append(entry.letter)
        own = (text if len(of) == len(self.entries) else f"{', '.join(of)}: {text}" for text, of in letters.items())
        return [*self._notes, *own]

    def to_json(self) -> dict[str, Any]:
        arms = [
            {
                "label": entry.label,
                "suite_run_id": entry.summary.run_id,
                "rank": entry.rank,
                "tied": entry.tied,
                "pass_rate": entry.summary.pass_rate.value,
                "ci95": list(entry.summary.pass_rate.ci95),
                **entry.summary.model_dump(mode="json", include=_COUNTS),
                "reused": entry.reused,
                "cost_per_attempt_usd": entry.cost_per_attempt,
                "tasks": [task.model_dump(mode="json", include=_COUNTS | {"id"}) for task in entry.summary.tasks],
                "slices": {part.tag: part.rates[index].model_dump(mode="json") for part in slices},
            }
            for slices in [self.slices()]
            for index, entry in enumerate(self.entries)
        ]
        return {"headline": self.headline, "arms": arms, "notes": self.cautions()}

    def print(self, *, to_stderr: bool = False) -> None:
        screen = Screen(to_stderr=to_stderr)
        screen.line()
        screen.paragraph(self.headline, style="bold")
        screen.paragraph(f"{self.scope}. {TIES}", style="dim")
        screen.line()
        self._print_entries(screen)
        rows, slices = self.rows(), self.slices()
        if slices:
            table = [[f"{part.tag} ({part.n_tasks})", *(_shaded(rate.value) for rate in part.rates)] for part in slices]
            self._print_grid(screen, "Tag", table)
        self._print_grid(screen, self.noun.capitalize(), [[row[0].summary.id, *map(_tile, row)] for row in rows])
        marks = "".join(result.marks for row in rows[:MAX_ROWS_SHOWN] for result in row)
        if legend := [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks]:
            screen.paragraph("; ".join(legend), style="dim")
        if cautions := self.cautions():
            screen.line()
        for caution in cautions:
            screen.paragraph(caution, lead=Styled("! ", "bold yellow"))

    def _print_entries(self, screen: Screen) -> None:
        """Give each label a line of its own, so that no length of it can push a figure off the screen."""
        leads = [f"{entry.place:<4}{entry.letter:<3}" for entry in self.entries]
        indent = " " * len(leads[-1])
        for lead, entry in zip(leads, self.entries, strict=True):
            rate = entry.summary.pass_rate
            screen.paragraph(entry.label, lead=Styled(lead, "bold green" if entry.rank == 1 else "bold"), style="bold")
            if screen.width >= 72:
                screen.line(indent, Styled(_bar(rate), "cyan"), f"  {with_interval(rate)} passed")
            else:
                screen.paragraph(f"{with_interval(rate)} passed", lead=indent)
            figures = [entry.tally, f"{money(entry.cost_per_attempt)} an attempt", f"run {entry.summary.run_id}"]
            screen.paragraph("; ".join(figures), lead=indent, style="dim")

    def _print_grid(self, screen: Screen, title: str, rows: Sequence[Sequence[Span]]) -> None:
        """Print a column for each run, in as many tables as it takes to fit the screen."""
        table = [[Styled(text, "dim") for text in (title, *(e.letter for e in self.entries))], *rows[:MAX_ROWS_SHOWN]]
        widest = max(cells(cell.text) for row in table for cell in row[1:] if isinstance(cell, Styled))
        across = max(1, (screen.width - 20) // (widest + 2))
        for start in range(1, len(self.entries) + 1, across):
            screen.line()
            screen.table([[row[0], *row[start : start + across]] for row in table])
        if len(rows) > MAX_ROWS_SHOWN:
            screen.line(Styled(f"... and {len(rows) - MAX_ROWS_SHOWN:,} more; --json lists them all", "dim"))


_COUNTS = {"planned", "passed", "failed", "errors", "unfinished", "mean_score"}
_MARKS = {"!": "has errors or unfinished attempts", "*": "has reused attempts"}


def print_leaderboard(stores: Sequence[RunStore], *, to_stderr: bool = False) -> None:
    Leaderboard(stores, allow_changed=True).print(to_stderr=to_stderr)


def write_leaderboard(stores: Sequence[RunStore], path: Path) -> None:
    from ageval.report.exports import write_file
    from ageval.report.html import leaderboard_page

    write_file(path, [leaderboard_page(Leaderboard(stores, allow_changed=True))])


def leaderboard_json(stores: Sequence[RunStore]) -> dict[str, Any]:
    return Leaderboard(stores, allow_changed=True).to_json()


def _labels(headers: Sequence[RunHeader]) -> list[str]:
    """Name each run by its arm, or by the agent and model where those differ. Equal names get the run's id."""
    agents = [abbreviated_list(task.setup.agent for task in header.tasks) for header in headers]
    models = [abbreviated_list(filter(None, (model_of(task.setup) for task in header.tasks))) for header in headers]
    differing = [names for names in (agents, models) if len(set(names)) > 1]
    labels = [
        one_line(header.arm.label if header.arm else ", ".join(filter(None, (names[index] for names in differing))))
        for index, header in enumerate(headers)
    ]
    return [
        f"run {header.id}" if not label else f"{label} (run {header.id})" if labels.count(label) > 1 else label
        for header, label in zip(headers, labels, strict=True)
    ]


def _letter(index: int) -> str:
    """Count as a spreadsheet's columns do: A to Z, and then AA."""
    return (_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _tally(counts: RunSummary | TaskSummary, between: str, reused: int) -> str:
    parts = [
        f"{counts.passed:,}{between}{counts.planned:,}",
        count(counts.errors, "error") if counts.errors else "",
        f"{counts.unfinished:,} unfinished" if counts.unfinished else "",
        f"{reused:,} reused" if reused else "",
    ]
    return ", ".join(filter(None, parts))


def _bar(rate: Estimate, width: int = 30) -> str:
    """Draw an estimate and its interval on a line from 0 to 1."""
    low, value, high = (round(share * (width - 1)) for share in (rate.ci95[0], rate.value, rate.ci95[1]))
    return "".join("o" if x == value else "=" if low <= x <= high else "." for x in range(width))


def _shaded(share: float, text: str = "") -> Styled:
    return Styled(text or percent(share), "green" if share == 1 else "red" if share == 0 else "")


def _tile(result: TaskResult) -> Styled:
    task = result.summary
    return _shaded(task.pass_rate.value, f"{task.passed}/{task.planned}{result.marks}")

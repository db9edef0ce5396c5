"""Prints a run's summary, a comparison, the list of runs or one attempt, to fit in 80 columns."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from ageval.records.store import RunStore
from ageval.report import comparing
from ageval.report.commands import reference_to, rerun_command, resume_command, show_command
from ageval.report.overview import MAX_WARNINGS_SHOWN, Overview
from ageval.report.phrases import interval_of, score_of
from ageval.report.screen import Screen, Span, Styled, status
from ageval.report.words import abridged, one_line, percent
from ageval.stats.summary import RunSummary

if TYPE_CHECKING:
    from ageval.stats.comparison import Comparison

MAX_ROWS_SHOWN = 20
MAX_KS = 5
_VERDICT_STYLES = {"better": "bold green", "worse": "bold red", "inconclusive": "bold yellow"}


def print_summary(
    store: RunStore,
    *,
    to_stderr: bool = False,
    every_task: bool = False,
    called: str = "",
    warnings_shown: bool = False,
) -> RunSummary:
    """Print a run's summary, and return its figures so that the caller need not read the record again.

    `every_task` lists all tasks and all warnings. `called` is how the user named the run, for when its id would not
    find it. `warnings_shown` leaves out the stored warnings, because the command has just printed them.
    """
    screen, overview = Screen(to_stderr=to_stderr), Overview(store)
    summary = overview.summary
    screen.line()
    verdict = status(overview.verdict, len(overview.verdict) + 2)
    screen.paragraph(f"{percent(summary.pass_rate.value)} passed: {score_of(summary)}", lead=verdict, style="bold")
    interval = f"95% interval {interval_of(summary.pass_rate)}, {overview.scope}"
    screen.paragraph(interval, lead=" " * len(verdict.text), style="dim")
    screen.line()
    _print_tasks(screen, overview, len(summary.tasks) if every_task else MAX_ROWS_SHOWN)
    _print_ks(screen, overview)
    source = store.header.source
    print_facts(screen, {"Run": f"{store.header.id} of {source.name}"} | overview.facts())
    screen.line()
    max_warnings = 0 if warnings_shown else None if every_task else MAX_WARNINGS_SHOWN
    if cautions := overview.cautions(max_warnings):
        for caution in cautions:
            screen.paragraph(caution, lead=Styled("! ", "bold yellow"))
        screen.line()
    if command := _next_command(overview, reference_to(store) or called):
        screen.line(Styled("Next: ", "dim"), Styled(command, "cyan"))
    return summary


def print_facts(screen: Screen, facts: dict[str, str]) -> None:
    width = max(map(len, facts), default=0) + 2
    for label, text in facts.items():
        screen.paragraph(text, lead=Styled(label.ljust(width), "dim"))


def _print_tasks(screen: Screen, overview: Overview, limit: int) -> None:
    tasks = overview.failures_first()
    if len(tasks) > limit:
        tasks = [task for task in tasks if task.status in ("FAIL", "ERROR")][:limit]
    rows: list[list[Span]] = []
    for task in tasks:
        word = "-" if task.status == "UNFINISHED" else task.status
        needs = "" if task.min_pass_rate in (None, 1) else f" (needs {percent(task.min_pass_rate or 0)})"
        rows.append([status(word), task.id, Styled(score_of(task) + needs if task.planned > 1 else "", "dim")])
    for task, line in zip(tasks, screen.aligned(rows, elastic=1), strict=True):
        screen.line(*line)
        for failure in overview.failure_groups.get(task.id, ()):
            more = f" and {failure.times - 1} more" if failure.times > 1 else ""
            which = f"#{failure.number}{more}: " if task.planned > 1 else ""
            screen.paragraph(abridged(one_line(which + failure.reason), screen.width * 7 // 4), lead="  ")
    not_passed = sum(task.status in ("FAIL", "ERROR") for task in overview.summary.tasks)
    if not_passed > len(tasks):
        screen.line(Styled(f"... and {not_passed - len(tasks):,} more that did not pass", "dim"))
    if tasks:
        screen.line()


def _print_ks(screen: Screen, overview: Overview) -> None:
    rows = overview.k_rows()
    if not rows or overview.summary.unfinished:
        return
    titles = [Styled(title, "dim") for title in ("k", "pass@k (any of k)", "pass^k (all of k)", "")]
    screen.table([titles, *rows[:-1][: MAX_KS - 1], rows[-1]], elastic=3)
    screen.line()


def _next_command(overview: Overview, reference: str) -> str | None:
    """Suggest the command to run next.

    An empty `reference` means that the record is not kept, so a failure can only be examined by running it again.
    """
    header = overview.header
    if header.status in ("stopped", "interrupted"):
        return resume_command(header, reference) if reference else rerun_command(header)
    failing = next((task.id for task in overview.failures_first() if task.id in overview.failure_groups), None)
    if failing is None or header.status == "running":
        return f"ageval view {shlex.quote(reference)}" if reference else None
    if reference:
        return show_command(reference, failing, overview.failure_groups[failing][0].number)
    return rerun_command(header, next(task for task in header.tasks if task.id == failing)) + " --report"


def print_comparison(comparison: Comparison, *, to_stderr: bool = False) -> None:
    screen = Screen(to_stderr=to_stderr)
    screen.line()
    verdict = Styled(f"{comparison.verdict.upper()}  ", _VERDICT_STYLES[comparison.verdict])
    screen.paragraph(comparing.comparison_headline(comparison), lead=verdict, style="bold")
    screen.paragraph(comparing.certainty(comparison), lead=" " * len(verdict.text), style="dim")
    screen.line()
    for name, side in (("A", comparison.a), ("B", comparison.b)):
        rate = f"{percent(side.pass_rate.value)} passed: {score_of(side)}"
        screen.paragraph(rate, lead=Styled(f"{name}  {side.run_id}  ", "bold"))
        screen.paragraph(comparing.side_note(side), lead=" " * (len(side.run_id) + 5), style="dim")
    _print_flips(screen, comparison)
    screen.line()
    screen.line(Styled("What differs in the set-up:" if comparison.setup_differences else "Same set-up.", "dim"))
    for name, a, b in comparing.setup_rows(comparison)[:MAX_ROWS_SHOWN]:
        screen.paragraph(f"{name}: {a} -> {b}", lead="  ")
    if comparison.notes:
        screen.line()
    for note in comparison.notes:
        screen.paragraph(note, lead=Styled("! ", "bold yellow"))


def _print_flips(screen: Screen, comparison: Comparison) -> None:
    if not comparison.flipped:
        return
    flips = comparing.greatest_flips(comparison, MAX_ROWS_SHOWN)
    rows: list[list[Span]] = [[Styled(title, "dim") for title in ("Flipped", "", "A", "B", "p")]]
    for flip in flips:
        way = Styled("gained", "green") if flip.difference > 0 else Styled("lost", "red")
        tallies = (f"{side.passed} of {side.planned}" for side in (flip.a, flip.b))
        rows.append([way, flip.task_id, *tallies, comparing.p_value(flip.p_value)])
    screen.line()
    screen.table(rows, elastic=1)
    if left_out := len(comparison.flipped) - len(flips):
        screen.line(Styled(f"... and {left_out:,} more; --json lists them all", "dim"))

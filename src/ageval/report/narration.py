"""One attempt in the terminal: its conversation, and then how it was graded."""

from __future__ import annotations

from collections.abc import Iterable

from ageval.errors import InputError, suggest
from ageval.records.attempt import AttemptDetails, AttemptResult
from ageval.records.run import PlannedTask, Slot
from ageval.records.store import RunStore
from ageval.report.commands import rerun_command
from ageval.report.findings import CheckRow, check_rows_of
from ageval.report.phrases import figures_of, reason_of
from ageval.report.screen import Screen, Styled, status
from ageval.report.turns import Turn, attached_to, attachment_name, turns_of
from ageval.report.words import count, duration, one_line

MAX_LINES = 30
"""The limit for one tool result, diff or log, unless `--full` is given."""
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def find_attempt(store: RunStore, name: str, number: int | None) -> tuple[PlannedTask, AttemptResult]:
    """Find an attempt at the task whose id is `name`, or else the only task whose id contains it.

    Without a `number`, choose the first attempt that did not pass.
    """
    tasks = store.header.tasks
    matches = [task for task in tasks if task.id == name] or [task for task in tasks if name in task.id]
    if len(matches) != 1:
        cause = f"{name!r} fits several tasks of" if matches else f"there is no task {name!r} in"
        raise InputError.of(f"{cause} run {store.header.id}", fix=suggest(name, (task.id for task in matches or tasks)))
    task = matches[0]
    if number and number > task.attempts:
        fix = f"give --attempt a number up to {task.attempts}"
        raise InputError.of(f"{task.id} has {count(task.attempts, 'attempt')} in run {store.header.id}", fix=fix)
    numbers = [number] if number else range(1, task.attempts + 1)
    results = filter(None, (store.result(Slot(task.id, candidate)) for candidate in numbers))
    if result := min(results, key=lambda result: result.status == "PASS", default=None):
        return task, result
    cause = f"attempt {number} at {task.id} has not finished" if number else f"no attempt at {task.id} has finished"
    raise InputError.of(cause, fix="wait for the run, or resume it")


def print_attempt(store: RunStore, task: PlannedTask, result: AttemptResult, *, full: bool) -> None:
    """Print one attempt: its conversation, and then how it was graded."""
    details, printer = store.load(result).details, _AttemptPrinter(full)
    screen = printer.screen
    for conversation in details.transcript.conversations:
        if conversation.kind == "agent" or full:
            printer.heading(f"Conversation: {conversation.name}")
            for turn in turns_of(conversation.messages):
                printer.turn(turn)
    printer.evidence(details)
    printer.grading(check_rows_of(details, shown_reason=result.reason))
    # The verdict comes last, where the terminal leaves it in sight.
    screen.line()
    screen.line(
        status(result.status), "  ", Styled(one_line(task.id), "bold"), f", attempt {result.number} of {task.attempts}"
    )
    if result.status != "PASS":
        screen.paragraph(reason_of(result), lead="  ")
    if result.error and result.error.message not in reason_of(result):
        printer.excerpt(result.error.message, indent=2)
    screen.paragraph("; ".join(figures_of(result)), lead="  ", style="dim")
    if result.phases:
        phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in result.phases.items())
        screen.paragraph(phases, lead="  ", style="dim")
    screen.line()
    screen.line(Styled("Again: ", "dim"), Styled(rerun_command(store.header, task), "cyan"))


class _AttemptPrinter:
    """Prints the parts of an attempt. Untrusted text is indented, so it cannot be mistaken for a heading or verdict."""

    def __init__(self, full: bool) -> None:
        self.screen = Screen()
        self._full = full

    def heading(self, text: str) -> None:
        self.screen.line()
        self.screen.line(Styled(f"== {one_line(text)} ".ljust(min(self.screen.width, 80), "="), "dim"))

    def excerpt(self, text: str, *, indent: int, style: str = "") -> None:
        self.screen.block(self._cut(text), indent=indent, style=style)

    def turn(self, turn: Turn) -> None:
        message, screen = turn.message, self.screen
        step = f"  step {message.step}" if message.step and message.role == "user" else ""
        given = "  written by the author" if message.given and message.role != "system" else ""
        screen.line()
        screen.line(
            Styled(message.role, "bold cyan" if message.role == "user" else "bold"), Styled(step + given, "dim")
        )
        if turn.reasoning:
            self.excerpt(turn.reasoning, indent=2, style="dim")
        if message.text:
            screen.block(self._cut(message.text) if message.role == "system" else message.text, wrap=True)
        for part in attached_to(message):
            screen.paragraph(f"[attached: {attachment_name(part)}]", lead="  ", style="dim")
        for exchange in turn.exchanges:
            failure = f"  {exchange.failure}" if exchange.failure else ""
            screen.line("  ", Styled(f"> {one_line(exchange.call.name)}", "magenta"), Styled(failure, "red"))
            self.excerpt(exchange.arguments, indent=4)
            if exchange.result and exchange.result.text:
                self.screen.block(self._cut(exchange.result.text), indent=4, style="dim", margin="| ")

    def evidence(self, details: AttemptDetails) -> None:
        if details.changes:
            self.heading("Changed files")
        for change in details.changes:
            self.screen.line(f"{change.kind} ", Styled(one_line(change.path), "bold"))
            for line in self._cut(change.diff or "").splitlines():
                self.screen.block(line, style=_DIFF_STYLES.get(line[:1], ""))
        if details.changes_left_out:
            self.screen.line(Styled(f"... and {details.changes_left_out:,} more, not recorded", "dim"))
        traceback = {"traceback": details.case.traceback} if details.case and details.case.traceback else {}
        for name, text in (details.logs | traceback).items():
            if text:
                self.heading(f"Output: {name}")
                self.excerpt(text, indent=2)

    def grading(self, check_rows: Iterable[CheckRow]) -> None:
        group = None
        for row in check_rows:
            if row.group != group:
                self.heading(group := row.group)
            self.screen.paragraph(row.title, lead=status(row.status, 6))
            for label, text in row.notes.items() if row.status != "PASS" or self._full else ():
                lead = Styled(f"      {one_line(label)}: ", "dim")
                if "\n" in text.strip():
                    self.screen.line(lead)
                    self.excerpt(text, indent=8)
                else:
                    self.screen.paragraph(text, lead=lead)

    def _cut(self, text: str) -> str:
        lines, half = text.rstrip().split("\n"), MAX_LINES // 2
        if self._full or len(lines) <= MAX_LINES + 1:
            return text
        return "\n".join([*lines[:half], f"[{len(lines) - 2 * half:,} more lines; --full shows them]", *lines[-half:]])

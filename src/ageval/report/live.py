"""Progress on stderr while work goes on: a panel in a terminal, plain lines in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ageval.progress import Advance, Reporter, reporting_to
from ageval.records.attempt import AttemptResult
from ageval.records.run import RunHeader
from ageval.report.screen import Screen, Styled, is_terminal, shorten_name, status
from ageval.report.words import count, duration, money
from ageval.runs.execute import Observer

MOST_ATTEMPTS_LOGGED = 200
"""A larger run logs its totals now and then, in place of a line for each attempt."""
SECONDS_BETWEEN_TOTALS = 10


@contextmanager
def live_display() -> Iterator[Observer]:
    """Also shows what the code inside it tells `progress.reporter()`."""
    if is_terminal(sys.stderr):
        from ageval.report.panel import Panel

        with Panel() as panel, reporting_to(panel):
            yield panel
    else:
        log = Log()
        with reporting_to(log):
            yield log


@dataclass
class Tally:
    """How far a run has come."""

    planned: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    cost_usd: float | None = 0.0
    resumed_with: int = 0
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, header: RunHeader, finished: Iterable[AttemptResult]) -> Tally:
        tally = cls(header.planned)
        for result in finished:
            tally.add(result)
        tally.resumed_with = tally.done
        return tally

    @property
    def done(self) -> int:
        return sum(self.statuses[name] for name in ("PASS", "FAIL", "ERROR"))

    def add(self, result: AttemptResult) -> None:
        self.statuses[result.status] += 1
        cost = result.usage.cost_usd
        self.cost_usd = None if cost is None or self.cost_usd is None else self.cost_usd + cost

    def figures(self) -> list[Styled]:
        passed, failed, errors = (self.statuses[name] for name in ("PASS", "FAIL", "ERROR"))
        figures = [
            Styled(f"{passed:,} passed", "green" if passed else "dim"),
            Styled(f"{failed:,} failed", "red" if failed else "dim"),
            Styled(count(errors, "error"), "yellow" if errors else "dim"),
        ]
        if self.cost_usd != 0:
            figures.append(Styled("cost unknown" if self.cost_usd is None else money(self.cost_usd)))
        return figures

    def time_left(self) -> str | None:
        made, to_make = self.done - self.resumed_with, self.planned - self.done
        if made < 1 or to_make < 1:
            return None
        seconds = max(round((time.monotonic() - self.began) / made * to_make), 1)
        return f"about {duration(seconds).replace('.0 s', ' s')} left"


def opening_line(header: RunHeader, tally: Tally) -> str:
    tasks = count(len(header.tasks), "case" if header.source.kind == "plugin" else "task")
    resumed = f", {tally.done:,} already done" if tally.done else ""
    return f"run {header.id}: {header.source.name}, {tasks}, {count(header.planned, 'attempt')}{resumed}"


class Log(Observer, Reporter):
    """Only ever appends lines."""

    def __init__(self) -> None:
        self._screen = Screen(to_stderr=True)
        self._writing = threading.Lock()
        self._tally = Tally()
        self._next_totals = 0.0

    def notice(self, text: str) -> None:
        self._say(text)

    def warn(self, text: str) -> None:
        self._say(f"warning: {text}")

    def output(self, line: str) -> None:
        self._say(f"  {line.rstrip()}")

    @contextmanager
    def activity(self, label: str, total_bytes: int | None = None) -> Iterator[Advance]:
        self._say(f"{label} ...")
        began = time.monotonic()
        yield lambda _: None
        if (seconds := time.monotonic() - began) >= 1:
            self._say(f"{label}: done in {duration(seconds)}")

    def run_began(self, header: RunHeader, finished: Iterable[AttemptResult]) -> None:
        self._tally = Tally.of(header, finished)
        self._next_totals = time.monotonic() + SECONDS_BETWEEN_TOTALS
        self._say(opening_line(header, self._tally))

    def attempt_ended(self, result: AttemptResult) -> None:
        tally = self._tally
        tally.add(result)
        place = f"[{tally.done:>{len(str(tally.planned))}}/{tally.planned}] "
        if tally.planned <= MOST_ATTEMPTS_LOGGED:
            name = f"{shorten_name(result.task_id, 45)} #{result.number}"
            with self._writing:
                self._screen.line(place, status(result.status, 6), f"{name} ({duration(result.seconds)})")
        if time.monotonic() >= self._next_totals and (left := tally.time_left()):
            self._next_totals = time.monotonic() + SECONDS_BETWEEN_TOTALS
            self._say(place + ", ".join([*(figure.text for figure in tally.figures()), left]))

    def _say(self, text: str) -> None:
        first, *rest = text.split("\n")
        with self._writing:
            self._screen.line(first)
            # Indented, so that a line of foreign text cannot pass for one of ours.
            for line in rest:
                self._screen.line("  ", line.removeprefix("  "))

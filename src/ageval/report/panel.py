"""The live display in a terminal. It is drawn only while work goes on, so that it does not disturb prompts."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from ageval.progress import Advance, Reporter
from ageval.records.models import AttemptResult, RunHeader, Slot
from ageval.report.formatting import duration, one_line, printable
from ageval.report.live import RunProgress
from ageval.report.screen import STATUS_STYLES, shorten_name
from ageval.runs.execute import Observer

MAX_ROWS = 5
MAX_ARMS = 8
BAR_WIDTH = 30
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


@dataclass(eq=False)
class _Activity:
    label: str
    total_bytes: int | None
    bytes_done: int = 0
    began: float = field(default_factory=time.monotonic)

    def advance(self, size: int) -> None:
        self.bytes_done += size

    def progress(self) -> str:
        if self.total_bytes:
            return f"{decimal(self.bytes_done)} of {decimal(self.total_bytes)}"
        return decimal(self.bytes_done) if self.bytes_done else _since(self.began)


class Panel(Observer, Reporter):
    """Shows progress in a terminal. Events only change counters, which rich's thread draws a few times a second."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._progress: RunProgress | None = None
        self._running: dict[tuple[Slot, str], float] = {}
        self._latest: deque[tuple[AttemptResult, str]] = deque(maxlen=MAX_ROWS)
        self._activities: list[_Activity] = []
        self._switching = threading.Lock()
        self._closed = False
        self._live = Live(
            console=self._console,
            get_renderable=self._draw,
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,
        )

    def close(self) -> None:
        self._closed = True
        self._show_if_busy()

    def notice(self, text: str) -> None:
        self._console.print(Text(printable(text), "dim"), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), printable(text)), soft_wrap=True)

    def output(self, line: str) -> None:
        self.notice(f"  {line.rstrip()}")

    @contextmanager
    def activity(self, label: str, total_bytes: int | None = None) -> Iterator[Advance]:
        activity = _Activity(one_line(label), total_bytes)
        self._activities.append(activity)
        self._show_if_busy()
        try:
            yield activity.advance
        finally:
            self._activities.remove(activity)
            self._show_if_busy()

    def run_began(self, header: RunHeader, finished: Iterable[AttemptResult]) -> None:
        if not (header.arm and self._progress):
            self._progress = RunProgress()
        self._running.clear()
        self._latest.clear()
        self.notice(self._progress.begin(header, finished))
        self._show_if_busy()

    def attempt_began(self, slot: Slot, arm: str = "") -> None:
        self._running[slot, arm] = time.monotonic()

    def attempt_ended(self, result: AttemptResult, arm: str = "") -> None:
        self._running.pop((result.slot, arm), None)
        self._latest.append((result, arm))
        if self._progress:
            self._progress.add(result, arm)

    def _show_if_busy(self) -> None:
        with self._switching:
            if (self._progress or self._activities) and not self._closed:
                self._live.start(refresh=True)
            else:
                self._live.stop()

    def _draw(self) -> Group:
        # Other threads go on changing these while they are drawn, hence the copies.
        running, spinner = self._running.copy(), SPINNER[int(time.monotonic() * 8) % len(SPINNER)]
        lines = [
            _line((f"{result.status:<6}", STATUS_STYLES[result.status]), _name(result.slot, arm), _outcome(result))
            for result, arm in self._latest.copy()
        ]
        lines += [
            _line((f"{spinner:<6}", "cyan"), _name(slot, arm), (f"  {_since(began)}", "dim"))
            for (slot, arm), began in list(running.items())[:MAX_ROWS]
        ]
        lines += [
            _line((f"{spinner:<6}", "cyan"), activity.label, (f"  {activity.progress()}", "dim"))
            for activity in self._activities[:MAX_ROWS]
        ]
        if self._progress:
            lines += [_line(), *_arms(self._progress), *_totals(self._progress, len(running))]
        return Group(*lines)


def _arms(progress: RunProgress) -> list[Text]:
    arms = [(shorten_name(label, 40), arm) for label, arm in list(progress.arms.items())[:MAX_ARMS]]
    width = max((len(label) for label, _ in arms), default=0)
    return [_line(f"{label:<{width}}  ", _figures(arm)) for label, arm in arms]


def _figures(progress: RunProgress) -> Text:
    return Text(", ").join(Text(*figure) for figure in progress.figures())


def _totals(progress: RunProgress, running: int) -> list[Text]:
    bar, counted = Text(), 0
    for name, style in STATUS_STYLES.items():
        counted += progress.statuses[name]
        bar.append("━" * (BAR_WIDTH * counted // max(progress.planned, counted, 1) - len(bar)), style)
    bar.append("─" * (BAR_WIDTH - len(bar)), "dim")
    left = progress.time_left()
    return [
        _line(bar, f"  {progress.done:,} of {progress.planned:,} done", (f", {left}" if left else "", "dim")),
        _line(_figures(progress), f", {running} running"),
    ]


def _line(*parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _name(slot: Slot, arm: str) -> str:
    return f"{shorten_name(slot.task_id, 40)} #{slot.number}" + (arm and f"  {shorten_name(arm, 40)}")


def _outcome(result: AttemptResult) -> tuple[str, str]:
    took = "reused" if result.reused_from else duration(result.seconds)
    return f"  {took}  {one_line(result.reason[:200])}", "dim"


def _since(began: float) -> str:
    seconds = time.monotonic() - began
    return f"{seconds:.0f} s" if seconds < 60 else duration(seconds)

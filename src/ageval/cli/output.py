"""What the commands that make attempts share: progress and Ctrl-C while they run, and what they print at the end."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import typer

from ageval.cli import options
from ageval.cli.printing import BROKEN, json_pieces, print_pieces
from ageval.compat.ageval_cli_json import run_json
from ageval.errors import InputError, Location
from ageval.records.store import RunStore
from ageval.report.exports import write_file
from ageval.report.live import live_display
from ageval.report.terminal import print_comparison, print_summary
from ageval.runs.execute import Observer, RunInterrupted
from ageval.stats.summary import RunSummary

T = TypeVar("T")
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def watch(work: Callable[[Observer], Awaitable[T]]) -> T:
    """Run `work` with a display of its progress. The first Ctrl-C or SIGTERM stops it cleanly, and a second at once."""
    received: list[int] = []
    interrupted: list[RunStore] = []

    async def main(observer: Observer) -> T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def stop(number: int, _frame: object) -> None:
            if received:
                os._exit(128 + number)
            received.append(number)
            if asyncio.current_task(loop) is task:  # Loading and preparing never wait, so they cannot be cancelled.
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(task.cancel)

        # A signal that is ignored, as under `nohup`, stays so.
        handled = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, stop) for number in handled}
        try:
            return await work(observer)
        except RunInterrupted as interruption:
            interrupted.append(interruption.store)
            raise
        except KeyboardInterrupt:
            raise asyncio.CancelledError from None
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    try:
        with live_display() as observer, _stdout_to_stderr():
            return asyncio.run(main(observer))
    except asyncio.CancelledError:
        for store in interrupted:
            print_summary(store, to_stderr=True, warnings_shown=True)
        raise typer.Exit(128 + (received[0] if received else signal.SIGINT)) from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result: what handlers, checkers and their programs print goes to stderr."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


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
        """Print the run's summary, and write its reports."""
        summary = self._summarize(store)
        if self.report is not None:
            from ageval.report.html import write_report

            write_report(store, path := self._report_path(store))
            announce_report(path)
        return summary

    def conclude_lift(self, baseline: RunStore, skilled: RunStore, skill: str) -> int:
        """Print the comparison of two finished runs, write its reports, and return the exit code."""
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
        """Print and write the JSON. It is made anew for each reader, since its iterators can be read only once."""
        if self.result_file:
            write_file(self.result_file, json_pieces(document()))
        if self.as_json:
            print_pieces(json_pieces(document()))

    def _summarize(self, store: RunStore) -> RunSummary:
        summary = print_summary(store, to_stderr=self.as_json, warnings_shown=True)
        if self.junit is not None:
            from ageval.report.exports.ci import write_junit

            write_junit(store, self.junit)
        return summary

    def _report_path(self, store: RunStore) -> Path:
        return store.folder / "report.html" if self.report == options.DEFAULT_REPORT else Path(str(self.report))


def announce_report(path: Path) -> None:
    print(f"report: {Location(path)}", file=sys.stderr)


def _require_writable(path: Path) -> None:
    """Refuse a mistyped path before the run is paid for."""
    nearest = next(above for above in (path, *path.absolute().parents) if above.exists())
    if path.is_dir() or not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise InputError.of("no file can be written here", fix="name a file in a writable folder", at=Location(path))


def _is_one_named_attempt(store: RunStore) -> bool:
    """Say whether the run asked for one attempt at one task, by the task's name or its folder."""
    header = store.header
    by_name = list(header.options.get("tasks", ())) == [header.tasks[0].id]
    by_folder = header.source.kind == "harbor" and Path(header.source.path).name == header.tasks[0].id
    return header.planned == 1 and (by_name or by_folder)

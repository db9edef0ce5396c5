"""What the commands that make attempts share: the display, Ctrl-C, the summary and the exit code."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import typer

from ageval.cli import options
from ageval.errors import InputError, Location
from ageval.records.store import RunStore
from ageval.report.live import live_display
from ageval.report.terminal import print_summary
from ageval.runs.lifecycle import RunInterrupted
from ageval.runs.scheduler import Observer

T = TypeVar("T")
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def watch(work: Callable[[Observer], Awaitable[T]]) -> T:
    """The first Ctrl-C or SIGTERM stops `work` in good order; a second one leaves at once."""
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
        heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, stop) for number in heeded}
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
        with live_display() as observer:
            return asyncio.run(main(observer))
    except asyncio.CancelledError:
        for store in interrupted:
            print_summary(store, to_stderr=True)
        raise typer.Exit(128 + (received[0] if received else signal.SIGINT)) from None


def conclude(store: RunStore, *, to_stderr: bool, report: str | Path | None = None, junit: Path | None = None) -> int:
    """Print the summary, write the files that were asked for, and give the exit code."""
    summary = print_summary(store, to_stderr=to_stderr)
    if report is not None:
        from ageval.report.html import write_report

        path = report_path(store, report)
        write_report(store, path)
        typer.echo(f"report: {path}", err=True)
    if junit is not None:
        from ageval.report.junit import write_junit

        write_junit(store, junit)
    return summary.exit_code


def require_writable(*asked: str | Path | None) -> None:
    """A mistyped path should show before the run is paid for."""
    for path in (Path(each) for each in asked if each is not None and each != options.DEFAULT_REPORT):
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if path.is_dir() or not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise InputError.of(
                "no file can be written here", fix="name a file in a writable folder", at=Location(path)
            )


def report_path(store: RunStore, asked: str | Path) -> Path:
    return store.folder / "report.html" if asked == options.DEFAULT_REPORT else Path(asked)


def run_document(store: RunStore) -> dict[str, Any]:
    """A run that asked for one attempt at one task, by its name or its folder, has the shape of that attempt."""
    from ageval.stats.peer_json import run_json

    header = store.header
    named_one = list(header.options.get("tasks", ())) == [header.tasks[0].id]
    is_one = header.source.kind == "harbor" and Path(header.source.path).name == header.tasks[0].id
    return run_json(store, single=header.planned == 1 and (named_one or is_one))

"""What the commands that make attempts share: the display of progress, and Ctrl-C."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer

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


def budget_left(store: RunStore) -> float | None:
    """What a finished run has not spent of its budget."""
    budget = store.header.budget_usd
    return budget and max(budget - sum(result.usage.cost_usd or 0 for result in store.results()), 0)

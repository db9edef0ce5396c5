"""Makes the attempts of a run, several at a time, and stores each before anyone hears of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from ageval.errors import RunStopped
from ageval.records.models import Attempt, AttemptResult, RunHeader, Slot


class Observer:
    """Hears how a run goes. The terminal display overrides these methods."""

    def run_began(self, header: RunHeader, finished: Iterable[AttemptResult]) -> None:
        """`finished` holds the attempts that a resumed run already has."""

    def attempt_began(self, slot: Slot) -> None: ...

    def attempt_ended(self, result: AttemptResult) -> None: ...


async def schedule(
    slots: Iterable[Slot],
    perform: Callable[[Slot], Awaitable[Attempt]],
    save: Callable[[Attempt], AttemptResult] | None,
    *,
    concurrency: int,
    observer: Observer,
) -> None:
    """Raises `RunStopped` once the attempts under way have ended; those that could still finish are kept."""
    pending = iter(slots)
    stops: list[RunStopped] = []

    async def work() -> None:
        while not stops and (slot := next(pending, None)):
            observer.attempt_began(slot)
            try:
                attempt = await perform(slot)
                observer.attempt_ended(await _saved(attempt, save) if save else attempt.result)
            except RunStopped as stop:
                stops.append(stop)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(work())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    if stops:
        raise stops[0]


async def _saved(attempt: Attempt, save: Callable[[Attempt], AttemptResult]) -> AttemptResult:
    saving = asyncio.ensure_future(asyncio.to_thread(save, attempt))
    try:
        return await asyncio.shield(saving)
    except asyncio.CancelledError:
        # The attempt is finished and paid for, so Ctrl-C waits until it is on disk.
        await saving
        raise

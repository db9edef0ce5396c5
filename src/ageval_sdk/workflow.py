"""Several things at once, in a `run.py`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def bounded_gather(
    aws: Iterable[Awaitable[T]], *, limit: int, timeout: float | None = None
) -> list[T | BaseException]:
    """The results in the order given. A failure, or `TimeoutError` after `timeout` seconds of its own, takes a slot."""
    gate = _gate(limit)
    return await asyncio.gather(*(_in_turn(each, gate, timeout) for each in aws), return_exceptions=True)


async def first_success(
    aws: Iterable[Awaitable[T]], *, limit: int | None = None, accept: Callable[[T], bool] | None = None
) -> T:
    """The first result that is accepted; the rest are cancelled. Raises `RuntimeError` if there is none."""
    waiting = list(aws)
    gate = _gate(len(waiting) + 1 if limit is None else limit)
    tasks = [asyncio.ensure_future(_in_turn(each, gate, None)) for each in waiting]
    failure = None
    try:
        for finished in asyncio.as_completed(tasks):
            try:
                result = await finished
            except Exception as error:
                failure = error
                continue
            if accept is None or accept(result):
                return result
        raise RuntimeError("no result was accepted") from failure
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for never_started in filter(inspect.iscoroutine, waiting):
            never_started.close()


async def collect_results(values: Iterable[Any]) -> list[Any]:
    """Awaits those that can be awaited, one after another."""
    return [await value if inspect.isawaitable(value) else value for value in values]


def _gate(limit: int) -> asyncio.Semaphore:
    if limit < 1:
        raise ValueError("limit must be at least 1")
    return asyncio.Semaphore(limit)


async def _in_turn(awaitable: Awaitable[T], gate: asyncio.Semaphore, timeout: float | None) -> T:
    async with gate:
        try:
            return await asyncio.wait_for(awaitable, timeout)
        except asyncio.TimeoutError as error:  # Not the built-in class before Python 3.11.
            raise TimeoutError(*error.args) from None

"""One event loop, in a thread, for all the engine's work.

Shells and HTTP clients belong to the loop that made them, while a test may have no loop, or a new one each time.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Job = Callable[[], None]


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ageval", daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def finish(work: Coroutine[Any, Any, T], jobs: SimpleQueue[Job | None] | None = None) -> T:
    """Wait for `work`, and meanwhile do in this thread the `jobs` that it hands back."""
    __tracebackhide__ = True
    jobs = jobs or SimpleQueue()
    future = start(work)
    future.add_done_callback(lambda _: jobs.put(None))
    try:
        while job := jobs.get():
            job()
        return future.result()
    finally:
        future.cancel()

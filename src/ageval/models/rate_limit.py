"""Slows a run down for a server that answers 429."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_log = logging.getLogger(__name__)


class RateLimiter:
    """Limits the calls in flight to one server, as TCP does: it halves the limit at a 429, then raises it slowly."""

    def __init__(self) -> None:
        self._window = math.inf
        """How many calls may be in flight at once."""
        self.successes = 0
        self._in_flight = 0
        self._resume_at = 0.0
        self._halved_at = 0.0
        self._waiting: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait until a call may start. Calls start in the order in which they asked."""
        woken = asyncio.Event()
        self._waiting.append(woken)
        try:
            while True:
                if self._waiting[0] is not woken or self._in_flight + 1 > self._window:
                    await woken.wait()
                    woken.clear()
                elif (pause := self._resume_at - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                else:
                    break
        finally:
            self._waiting.remove(woken)
            self._wake_next()
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._wake_next()

    def succeeded(self) -> None:
        self.successes += 1
        self._window += 1 / self._window

    def refused(self, *, sent_at: float, wait: float) -> None:
        """Record a 429, from within `slot`. Calls that were sent and refused together halve the window only once."""
        now = time.monotonic()
        self._resume_at = max(self._resume_at, now + wait)
        if sent_at >= self._halved_at:
            self._halved_at = now
            self._window = max(1, min(self._window, self._in_flight) / 2)
            _log.debug("rate limited: at most %d calls at once from now", self._window)

    def _wake_next(self) -> None:
        if self._waiting:
            self._waiting[0].set()

"""Slows every call to a server when it answers 429, the way TCP does: halve at a refusal, then grow slowly."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Pace:
    def __init__(self) -> None:
        self._window = math.inf
        """How many calls may be under way at once."""
        self.successes = 0
        self._under_way = 0
        self._resume_at = 0.0
        self._halved_at = 0.0
        self._waiting: deque[asyncio.Event] = deque()

    @property
    def is_holding_back(self) -> bool:
        return time.monotonic() < self._resume_at or self._under_way + 1 > self._window

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits until a call may start. Turns are given in the order in which they were asked for."""
        woken = asyncio.Event()
        self._waiting.append(woken)
        try:
            while True:
                if self._waiting[0] is not woken or self._under_way + 1 > self._window:
                    await woken.wait()
                    woken.clear()
                elif (pause := self._resume_at - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                else:
                    break
        finally:
            self._waiting.remove(woken)
            self._wake_next()
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._wake_next()

    def succeeded(self) -> None:
        self.successes += 1
        self._window += 1 / self._window

    def refused(self, *, sent_at: float, wait: float) -> None:
        """Call within the turn. The calls that were sent together and refused together halve the window once."""
        now = time.monotonic()
        self._resume_at = max(self._resume_at, now + wait)
        if sent_at >= self._halved_at:
            self._halved_at = now
            self._window = max(1, min(self._window, self._under_way) / 2)

    def _wake_next(self) -> None:
        if self._waiting:
            self._waiting[0].set()

"""How many cases, and how many runs of one case, go on at once."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from ageval.records.models import Slot
from ageval.runs.cases.selection import PluginCase


class Pacing:
    def __init__(self, cases: Sequence[PluginCase], cases_at_once: int) -> None:
        self._cases = cases
        self._cases_at_once = cases_at_once
        self._most = {each.id: each.case.execution.repeat_concurrency or each.attempts for each in cases}
        self._running: Counter[str] = Counter()
        self._waiting: dict[asyncio.Event, str] = {}

    def slots(self) -> Iterator[Slot]:
        """Case by case, but passing over a case that is at its own limit while another could start."""
        left = deque((each.id, deque(range(1, each.attempts + 1))) for each in self._cases)
        while left:
            near = range(min(len(left), self._cases_at_once))
            index = next((index for index in near if self._has_room(left[index][0])), 0)
            case_id, numbers = left[index]
            slot = Slot(case_id, numbers.popleft())
            if not numbers:
                del left[index]
            yield slot

    @asynccontextmanager
    async def turn(self, case_id: str) -> AsyncIterator[None]:
        admitted = asyncio.Event()
        self._waiting[admitted] = case_id
        self._admit()
        try:
            # A scripted run never waits for anything, and would otherwise keep Ctrl-C from being noticed.
            await asyncio.sleep(0)
            await admitted.wait()
            yield
        finally:
            if self._waiting.pop(admitted, None) is None:
                self._running -= Counter([case_id])
            self._admit()

    def _admit(self) -> None:
        for admitted, case_id in list(self._waiting.items()):
            if self._has_room(case_id):
                self._running[case_id] += 1
                del self._waiting[admitted]
                admitted.set()

    def _has_room(self, case_id: str) -> bool:
        if case_id in self._running:
            return self._running[case_id] < self._most[case_id]
        return len(self._running) < self._cases_at_once

"""Lets a tool find out how much of the agent's time is left, whichever limit comes first."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

_clocks: ContextVar[tuple[asyncio.Timeout, ...]] = ContextVar("clocks", default=())


@asynccontextmanager
async def agent_timeout_at(deadline: float | None) -> AsyncIterator[asyncio.Timeout]:
    """Do as `asyncio.timeout_at` does, and make the deadline known to `seconds_left`."""
    async with asyncio.timeout_at(deadline) as clock:
        token = _clocks.set((*_clocks.get(), clock))
        try:
            yield clock
        finally:
            _clocks.reset(token)


def seconds_left() -> float:
    """Return the time until the agent is stopped, which is infinite if it has no limit."""
    deadlines = (deadline for clock in _clocks.get() if (deadline := clock.when()) is not None)
    return min(deadlines, default=math.inf) - asyncio.get_running_loop().time()

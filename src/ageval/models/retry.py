"""Classifies failed model calls, and slows all calls to a server that answers 429.

Providers differ in their error classes, so the HTTP status and the message decide the kind of a fault.
"""

from __future__ import annotations

import asyncio
import email.utils
import logging
import math
import re
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from ageval.secrets import redact

MAX_MESSAGE_CHARACTERS = 500
_MAX_WRAPPERS = 10
_SPENT = re.compile(
    r"insufficient_quota|check your plan and billing details(?!.*retry)|credit balance is too low", re.DOTALL
)
_CONTEXT_FULL = re.compile(r"context_length_exceeded|exceeds? the (available )?context (size|window)")
_FLAGGED = re.compile(r"moderation|flagged", re.IGNORECASE)
_CLASS_NAMES = re.compile(r"^((litellm\.)?\w+(Error|Exception|Timeout)|litellm\.Timeout)(: ?| - )")
_log = logging.getLogger(__name__)

FaultKind = Literal["bad_key", "no_quota", "context_full", "rate_limit", "transient", "refused"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    retry_after: float | None = None


def fault_of(error: Exception, litellm: Any, address: str | None) -> Fault:
    if isinstance(error, TimeoutError | litellm.Timeout):
        return Fault("transient", "no reply came within the timeout")
    if _never_connected(error):  # LiteLLM calls this a 500, which no server sent.
        return Fault("transient", redact(f"cannot connect to {address or 'the provider'}"))
    status = getattr(error, "status_code", None)
    text = redact(getattr(error, "message", None) or str(error)).partition("Traceback (most recent")[0]
    kind = "context_full" if isinstance(error, litellm.ContextWindowExceededError) else _kind(status, text)
    while prefix := _CLASS_NAMES.match(text):
        text = text[prefix.end() :]
    text = " ".join(text.split())[:MAX_MESSAGE_CHARACTERS]
    headers = getattr(error, "litellm_response_headers", None) or {}
    return Fault(kind, f"HTTP {status}: {text}" if status else text, _retry_after(headers))


def _never_connected(error: BaseException) -> bool:
    import httpx

    for _ in range(_MAX_WRAPPERS):
        if isinstance(error, httpx.ConnectError):
            return True
        error = error.__cause__ or error.__context__ or error
    return False


def _kind(status: int | None, text: str) -> FaultKind:
    if status == 401 or (status == 403 and not _FLAGGED.search(text)) or "Missing credentials" in text:
        return "bad_key"
    if status == 402 or _SPENT.search(text):
        return "no_quota"
    if _CONTEXT_FULL.search(text):
        return "context_full"
    if status == 429:
        return "rate_limit"
    return "refused" if status in range(400, 500) and status not in (408, 409) else "transient"


def _retry_after(headers: Any) -> float | None:
    by_name = {name.lower(): value for name, value in headers.items()}
    try:
        if "retry-after-ms" in by_name:
            seconds = float(by_name["retry-after-ms"]) / 1000
        elif date := email.utils.parsedate_tz(by_name["retry-after"]):
            seconds = email.utils.mktime_tz(date) - time.time()
        else:
            seconds = float(by_name["retry-after"])
    except (KeyError, ValueError, OverflowError):
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None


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

    @property
    def is_throttling(self) -> bool:
        return time.monotonic() < self._resume_at or self._in_flight + 1 > self._window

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

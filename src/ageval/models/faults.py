"""What a failed model call means. Providers differ in their error classes, so the status and the words decide."""

from __future__ import annotations

import email.utils
import math
import re
import time
from dataclasses import dataclass
from typing import Any, Literal

from ageval.secrets import redact

LONGEST_MESSAGE = 500
_MOST_WRAPPERS = 10
_SPENT = re.compile(
    r"insufficient_quota|check your plan and billing details(?!.*retry)|credit balance is too low", re.DOTALL
)
_CONTEXT_FULL = re.compile(r"context_length_exceeded|exceeds? the (available )?context (size|window)")
_FLAGGED = re.compile(r"moderation|flagged", re.IGNORECASE)
_CLASS_NAMES = re.compile(r"^((litellm\.)?\w+(Error|Exception|Timeout)|litellm\.Timeout)(: ?| - )")

FaultKind = Literal["bad_key", "no_quota", "context_full", "rate_limit", "passing", "refused"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    retry_after: float | None = None


def fault_of(error: Exception, litellm: Any, address: str | None) -> Fault:
    if isinstance(error, TimeoutError | litellm.Timeout):
        return Fault("passing", "no reply came within the timeout")
    if _never_connected(error):  # LiteLLM calls this a 500, which no server sent.
        return Fault("passing", redact(f"cannot connect to {address or 'the provider'}"))
    status = getattr(error, "status_code", None)
    text = redact(getattr(error, "message", None) or str(error)).partition("Traceback (most recent")[0]
    kind = "context_full" if isinstance(error, litellm.ContextWindowExceededError) else _kind(status, text)
    while prefix := _CLASS_NAMES.match(text):
        text = text[prefix.end() :]
    text = " ".join(text.split())[:LONGEST_MESSAGE]
    headers = getattr(error, "litellm_response_headers", None) or {}
    return Fault(kind, f"HTTP {status}: {text}" if status else text, _retry_after(headers))


def _never_connected(error: BaseException) -> bool:
    import httpx

    for _ in range(_MOST_WRAPPERS):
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
    return "refused" if status in range(400, 500) and status not in (408, 409) else "passing"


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

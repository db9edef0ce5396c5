"""Calls real models through LiteLLM, retries the calls that fail, and slows down for a server that answers 429."""

import asyncio
import email.utils
import logging
import math
import random
import re
import time
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from ageval import secrets
from ageval.errors import AgentFailure, AttemptError, RunStopped
from ageval.models.config import split_id
from ageval.models.pricing import usage_of
from ageval.models.protocol import CONTEXT_WINDOW, ModelSettings, Request, note_outage
from ageval.models.providers import connection_for, get_litellm, key_source
from ageval.models.wire import call_from_wire, to_wire, tool_to_wire
from ageval.progress import reporter
from ageval.transcript import Generation, Message, ToolCall

FIRST_WAIT_SECONDS = {"transient": 0.5, "rate_limit": 2.0}
MAX_WAIT_SECONDS = 120.0
MAX_UNCOUNTED_TRIES = 50
MAX_MESSAGE_CHARACTERS = 500
RESPONSE_FORMAT = "response_format"
_NAMES_OF_THE_FORMAT = r"response_format|output_format|output_config\.format|text\.format|json_schema"
_NEED_CACHE_MARKS = ("anthropic", "bedrock")
"""The providers that cache only marked prompts. The others cache by default, and some refuse the marks."""
_CACHE_MARKS: list[dict[str, Any]] = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]
_SURROGATE = re.compile("[\ud800-\udfff]")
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
    """Classify a failed call. Providers differ in their error classes, so the HTTP status and the message decide."""
    if isinstance(error, TimeoutError | litellm.Timeout):
        return Fault("transient", "no reply came within the timeout")
    if _never_connected(error):  # LiteLLM calls this a 500, which no server sent.
        return Fault("transient", secrets.redact(f"cannot connect to {address or 'the provider'}"))
    status = getattr(error, "status_code", None)
    text = secrets.redact(getattr(error, "message", None) or str(error)).partition("Traceback (most recent")[0]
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


class _Server:
    """What a run has learnt about one model at one address."""

    def __init__(self) -> None:
        self.limiter = RateLimiter()
        self._refused_values: defaultdict[str, list[Any]] = defaultdict(list)

    async def call(self, litellm: Any, request: Request) -> tuple[Any, tuple[str, ...]] | Fault:
        """Return LiteLLM's response and the names of the settings that were left out to get it, or else the fault."""
        wanted = arguments_for(request)
        while True:
            sent = {name: value for name, value in wanted.items() if value not in self._refused_values.get(name, ())}
            try:
                # LiteLLM's own timeout is for each read, so a trickling server would never reach it.
                async with asyncio.timeout(request.settings.timeout_seconds):
                    response = await litellm.acompletion(**sent)
            except Exception as error:  # A reply that LiteLLM cannot read raises anything.
                fault = fault_of(error, litellm, sent["api_base"])
                # A setting that LiteLLM knows the model to lack is dropped. A server's own refusal stands, except of
                # the reply's format, for which the caller has a fallback.
                optional = request.settings.options if isinstance(error, litellm.UnsupportedParamsError) else ()
                named = [name for name in sent if name in (*optional, RESPONSE_FORMAT) and _mentions(fault, name)]
                if fault.kind != "refused" or not named:
                    return fault
                for name in named:
                    self._refuse(name, sent[name], request.settings)
                continue
            if not response.choices:
                return Fault("transient", "the reply holds no message")
            return response, tuple(sorted(wanted.keys() - sent.keys()))

    def _refuse(self, name: str, value: Any, settings: ModelSettings) -> None:
        if name not in self._refused_values:
            reporter().warn(f"{settings.name} does not take this {name}, so it is left out")
        if value not in self._refused_values[name]:
            self._refused_values[name].append(value)


def _mentions(fault: Fault, name: str) -> bool:
    words = _NAMES_OF_THE_FORMAT if name == RESPONSE_FORMAT else re.escape(name)
    return re.search(rf"\b({words})\b", fault.message) is not None


class LiveModel:
    """Calls real models. One instance serves a whole run, so that what one call learns of a server holds for all."""

    def __init__(self) -> None:
        self._servers: defaultdict[tuple[str, str | None], _Server] = defaultdict(_Server)
        self._stop: RunStopped | None = None

    async def complete(self, request: Request) -> Message:
        settings = request.settings
        server = self._servers[settings.name, settings.base_url]
        faults: list[str] = []
        try:
            return await self._complete(request, server, faults)
        except asyncio.CancelledError:
            if faults or server.limiter.is_throttling:
                note_outage(settings.name, faults[-1] if faults else "the run is slowed by its rate limit")
            raise

    async def _complete(self, request: Request, server: _Server, faults: list[str]) -> Message:
        litellm = await get_litellm()
        settings, limiter = request.settings, server.limiter
        started_at, started = time.time(), time.monotonic()
        counted, successes = 0, limiter.successes
        while True:
            async with limiter.slot():
                if self._stop:
                    raise RunStopped(self._stop.cause, self._stop.fix)
                sent_at = time.monotonic()
                outcome = await server.call(litellm, request)
                if not isinstance(outcome, Fault):
                    limiter.succeeded()
                    break
                self._raise_if_permanent(outcome, settings)
                wait = _wait_after(outcome, counted)
                if outcome.kind == "rate_limit":
                    limiter.refused(sent_at=sent_at, wait=wait)
            faults.append(outcome.message)
            # A 429 while other calls get through means that the run is too fast, and is not this call's failure.
            counted += outcome.kind != "rate_limit" or limiter.successes == successes
            successes = limiter.successes
            if not _may_retry(settings, counted, len(faults), time.monotonic() + wait - started):
                tries = f"{len(faults)} tries" if faults[1:] else "1 try"
                raise AttemptError("provider_error", f"{settings.name} failed after {tries}: {outcome.message}")
            _log.debug("%s: %s fault on try %d; waiting %.1f s", settings.name, outcome.kind, len(faults), wait)
            await asyncio.sleep(wait)
        response, dropped = outcome
        seconds = time.monotonic() - started
        _log.debug("%s replied to %s in %.2f s", settings.name, request.conversation, seconds)
        generation = Generation(
            model=settings.name, started_at=started_at, seconds=seconds, retries=tuple(faults), dropped=dropped
        )
        return message_of(response, request, generation)

    def _raise_if_permanent(self, fault: Fault, settings: ModelSettings) -> None:
        match fault.kind:
            case "context_full":
                raise AgentFailure(f"the context window of {settings.name} is full", limit=CONTEXT_WINDOW)
            case "refused":
                raise AttemptError("provider_error", f"{settings.name} refused the request: {fault.message}")
            case "bad_key":
                cause = f"the key for {settings.name} was refused: {fault.message}"
                self._stop = RunStopped(cause, f"correct {key_source(settings)}")
                raise self._stop
            case "no_quota":
                cause = f"the quota for {settings.name} is spent: {fault.message}"
                self._stop = RunStopped(cause, "add credit with the provider, or use another key")
                raise self._stop


def _wait_after(fault: Fault, earlier_faults: int) -> float:
    backoff = FIRST_WAIT_SECONDS[fault.kind] * 2 ** min(earlier_faults, 10) * random.uniform(0.75, 1.25)
    return min(backoff if fault.retry_after is None else fault.retry_after, MAX_WAIT_SECONDS)


def _may_retry(settings: ModelSettings, counted: int, tries: int, seconds: float) -> bool:
    in_time = settings.retry_seconds is None or seconds < settings.retry_seconds
    return in_time and max(counted, 1) <= settings.max_retries and tries - counted < MAX_UNCOUNTED_TRIES


def arguments_for(request: Request) -> dict[str, Any]:
    settings = request.settings
    arguments = {name: value for name, value in settings.options.items() if value is not None}
    provider, name = split_id(settings.name)
    model = f"{provider}/responses/{name}" if arguments.pop("api", None) == "responses" else settings.name
    if settings.base_url and "reasoning_effort" in arguments and provider == "openai" and not name.startswith("gpt-"):
        # LiteLLM cannot know what a model on somebody's own server takes, and would assume that it does not reason.
        arguments.setdefault("allowed_openai_params", ["reasoning_effort"])
    if request.tools:
        arguments["tools"] = [tool_to_wire(tool) for tool in request.tools]
    if request.response_schema is not None:
        schema = {"name": "reply", "schema": dict(request.response_schema), "strict": True}
        arguments[RESPONSE_FORMAT] = {"type": "json_schema", "json_schema": schema}
    if settings.cache_prompts and (provider in _NEED_CACHE_MARKS or "claude" in name):
        arguments["cache_control_injection_points"] = [dict(mark) for mark in _CACHE_MARKS]
    return arguments | {
        "model": model,
        "messages": [to_wire(message) for message in request.messages],
        **connection_for(settings),
        "timeout": settings.timeout_seconds,
        # Retries are ours alone: the client's own would go unrecorded and bypass the rate limiter.
        "max_retries": 0,
        "num_retries": 0,
        "stream": False,
    }


def message_of(response: Any, request: Request, generation: Generation) -> Message:
    """Convert LiteLLM's response to a message, adding the usage and the finish reason to `generation`."""
    choice = response.choices[0]
    fields = _storable(choice.message.model_dump(exclude_none=True))
    fields.pop("role", None)
    content = fields.pop("content", "")
    calls = tuple(_call_of(call, request) for call in fields.pop("tool_calls", ()))
    provider_fields = {name: value for name, value in fields.pop("provider_specific_fields", {}).items() if value}
    # LiteLLM gives thinking blocks twice.
    fields["provider_specific_fields"] = {name: value for name, value in provider_fields.items() if name not in fields}
    update = {"usage": usage_of(response, request.settings), "finish_reason": choice.finish_reason or "stop"}
    return Message(
        role="assistant",
        content=content,
        tool_calls=calls,
        extra={name: value for name, value in fields.items() if value} or None,
        generation=generation.model_copy(update=update),
    )


def _call_of(call: dict[str, Any], request: Request) -> ToolCall:
    name, arguments = call["function"].get("name", ""), call["function"].get("arguments", "")
    # Several servers send no text at all for a tool that needs no arguments.
    if not arguments and not any(tool.name == name and tool.parameters.get("required") for tool in request.tools):
        arguments = "{}"
    return call_from_wire(call.get("id") or f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _storable(value: Any) -> Any:
    """Replace lone surrogates, which are valid in JSON but cannot be written as UTF-8."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    return [_storable(item) for item in value] if isinstance(value, list) else value

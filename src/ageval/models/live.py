"""Real models, through LiteLLM."""

from __future__ import annotations

import asyncio
import random
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ageval import secrets
from ageval.errors import AgentFailure, AttemptError, Problem, Problems, RunStopped
from ageval.models import lazy_litellm
from ageval.models.completion import RESPONSE_FORMAT, arguments_for, message_of
from ageval.models.config import split_id
from ageval.models.faults import Fault, fault_of
from ageval.models.keys import key_problem, key_source
from ageval.models.outages import note_outage
from ageval.models.pace import Pace
from ageval.models.protocol import CONTEXT_WINDOW, ModelSettings, Request
from ageval.progress import reporter
from ageval.transcript import Generation, Message

FIRST_WAIT_SECONDS = {"passing": 0.5, "rate_limit": 2.0}
LONGEST_WAIT_SECONDS = 120.0
MOST_UNCOUNTED_TRIES = 50
_NAMES_OF_THE_FORMAT = r"response_format|output_format|output_config\.format|text\.format|json_schema"


def check_ready(settings: Sequence[ModelSettings], *, need_price: bool) -> None:
    """Raises `InputError` for a missing key, or for an unknown price if one is needed."""
    if not settings:
        return
    secrets.remember_variables()
    problems = Problems()
    distinct = {
        (each.name, each.base_url, each.api_key, each.price, each.needs_price): each for each in settings
    }.values()
    problems.add(*filter(None, map(key_problem, distinct)))
    problems.add(*filter(None, (_price_problem(each) for each in distinct if need_price or each.needs_price)))
    problems.raise_if_any()
    lazy_litellm.loading()


def _price_problem(settings: ModelSettings) -> Problem | None:
    if settings.price or _has_listed_price("/".join(split_id(settings.name))):
        return None
    cause = f"the price of the model {settings.name} is unknown, so its cost cannot be limited or checked"
    fix = "give US dollars for a million tokens: --price IN,OUT, or `price: {input: IN, output: OUT}` under `model`"
    return Problem(cause, fix, settings.declared_at)


def _has_listed_price(model: str) -> bool:
    litellm = lazy_litellm.loading().result()
    try:
        return any(litellm.cost_per_token(model, prompt_tokens=1, completion_tokens=1))
    except Exception:  # LiteLLM raises the base class for a model that it does not know.
        return False


class _Server:
    """What a run has learnt about one model at one address."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._refused_values: defaultdict[str, list[Any]] = defaultdict(list)

    async def call(self, litellm: Any, request: Request) -> tuple[Any, tuple[str, ...]] | Fault:
        """LiteLLM's response, and the names of the settings that were left out to get it."""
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
                return Fault("passing", "the reply holds no message")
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
    """One serves a whole run, so that what one call learns of a server holds for all."""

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
            if faults or server.pace.is_holding_back:
                note_outage(settings.name, faults[-1] if faults else "the run is slowed by its rate limit")
            raise

    async def _complete(self, request: Request, server: _Server, faults: list[str]) -> Message:
        litellm = await lazy_litellm.loaded()
        settings, pace = request.settings, server.pace
        started_at, started = time.time(), time.monotonic()
        counted, successes = 0, pace.successes
        while True:
            async with pace.turn():
                if self._stop:
                    raise RunStopped(self._stop.cause, self._stop.fix)
                sent_at = time.monotonic()
                outcome = await server.call(litellm, request)
                if not isinstance(outcome, Fault):
                    pace.succeeded()
                    break
                self._raise_if_lasting(outcome, settings)
                wait = _wait_after(outcome, counted)
                if outcome.kind == "rate_limit":
                    pace.refused(sent_at=sent_at, wait=wait)
            faults.append(outcome.message)
            # A 429 while other calls get through is the run's haste, not this call's failure.
            counted += outcome.kind != "rate_limit" or pace.successes == successes
            successes = pace.successes
            if not _may_retry(settings, counted, len(faults), time.monotonic() + wait - started):
                tries = f"{len(faults)} tries" if faults[1:] else "1 try"
                raise AttemptError("provider_error", f"{settings.name} failed after {tries}: {outcome.message}")
            await asyncio.sleep(wait)
        response, dropped = outcome
        seconds = time.monotonic() - started
        generation = Generation(
            model=settings.name, started_at=started_at, seconds=seconds, retries=tuple(faults), dropped=dropped
        )
        return message_of(response, request, generation)

    def _raise_if_lasting(self, fault: Fault, settings: ModelSettings) -> None:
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
    return min(backoff if fault.retry_after is None else fault.retry_after, LONGEST_WAIT_SECONDS)


def _may_retry(settings: ModelSettings, counted: int, tries: int, seconds: float) -> bool:
    in_time = settings.retry_seconds is None or seconds < settings.retry_seconds
    return in_time and max(counted, 1) <= settings.max_retries and tries - counted < MOST_UNCOUNTED_TRIES

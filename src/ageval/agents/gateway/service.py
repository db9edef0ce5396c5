"""The host's end of the gateway: starts the relay in the environment, and answers what it passes on."""

from __future__ import annotations

import asyncio
import functools
import secrets
import time
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import Field

from ageval.agents.executors import AgentContext
from ageval.agents.gateway.dialect import Wire
from ageval.agents.gateway.endpoints import Endpoints
from ageval.agents.gateway.ledger import Ledger
from ageval.agents.protocol import Turn
from ageval.environments.output import Capture
from ageval.environments.protocol import Command, Process
from ageval.errors import AgentFailure, AttemptError
from ageval.models.config import split_id

MAX_REQUEST_BYTES = 32 << 20
MOST_CALLS_AT_ONCE = 16
T = TypeVar("T")


class _Frame(Wire):
    """The relay runs as the agent's user, so it is trusted no more than the agent."""

    id: int = Field(ge=0, lt=1 << 62)
    path: str
    size: int = Field(ge=0, le=MAX_REQUEST_BYTES)


@functools.cache
def _source_of(program: str) -> str:
    return (Path(__file__).parent / "guest" / program).read_text(encoding="utf-8")


class Gateway:
    def __init__(self, seat: AgentContext) -> None:
        self.ledger = Ledger(seat.transcript.begin("gateway", "gateway"))
        self._seat = seat
        self._endpoints = Endpoints(seat.model, seat.settings, self.ledger)
        self._relay: Process | None = None
        self._key = f"gateway-{secrets.token_hex(12)}"
        self._socket = ""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None
        self._failed = asyncio.Event()
        self._calls_under_way = 0
        self._answered_at = 0.0

    @property
    def last_busy(self) -> float:
        """When the agent last waited for the model, on the monotonic clock."""
        return time.monotonic() if self._calls_under_way else self._answered_at

    async def command_for(self, argv: Sequence[str], variables: Mapping[str, str]) -> Command:
        """Starts the relay unless it is running. The command runs `argv` with the variables that lead to it."""
        if self._relay is None:
            await self._start_relay()
        environment = self._seat.environment
        model = split_id(self._seat.settings.name)[1]
        leads = {"OPENAI_API_KEY": self._key, "ANTHROPIC_API_KEY": self._key, "AGEVAL_MODEL": model}
        launch = [*self._guest("launch.py"), f"{environment.layout.home}/{self._socket}"]
        return Command([*launch, *argv], variables={**variables, **leads})

    async def serve_during(self, work: Coroutine[Any, Any, T], turn: Turn) -> T:
        """The result of `work`, unless a model call fails first: an agent would hide that, or retry it for ever."""
        self.ledger.begin_turn(turn)
        working, failing = asyncio.create_task(work), asyncio.create_task(self._failed.wait())
        try:
            await asyncio.wait((working, failing), return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            failing.cancel()
            await asyncio.gather(working, failing, return_exceptions=True)
        if failure := self._failure or self._endpoints.overflow:
            raise failure
        return working.result()

    async def close(self) -> None:
        """It can be used again."""
        tasks, relay, self._relay = list(self._tasks), self._relay, None
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._failure = self._endpoints.overflow = None
        self._failed.clear()
        if relay is not None:
            await relay.kill()

    def _guest(self, program: str) -> list[str]:
        return [self._seat.environment.python, "-I", "-S", "-c", _source_of(program)]

    async def _start_relay(self) -> None:
        environment, self._socket = self._seat.environment, f".gateway.{secrets.token_hex(4)}"
        variables = {"AGEVAL_GATEWAY_KEY": self._key, "AGEVAL_GATEWAY_MAX_BYTES": str(MAX_REQUEST_BYTES)}
        command = Command([*self._guest("relay.py"), self._socket], cwd=environment.layout.home, variables=variables)
        relay = self._relay = await environment.spawn(command)
        complaints = Capture(2000)
        draining = self._start(complaints.drain(relay.stderr))
        if (greeting := await relay.stdout.readline()) != b"ready\n":
            await relay.kill()
            await draining
            cause = (complaints.text or greeting.decode(errors="replace")).strip()
            raise AttemptError("gateway_start_failed", f"the model gateway needs Python 3.9 or later: {cause}")
        self._start(self._serve(relay))

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error
            self._failed.set()

    async def _serve(self, relay: Process) -> None:
        places, writing = asyncio.Semaphore(MOST_CALLS_AT_ONCE), asyncio.Lock()

        async def answer(frame: _Frame, body: bytes) -> None:
            self._calls_under_way += 1
            try:
                result = await self._endpoints.answer(frame.path, body)
            finally:
                self._calls_under_way -= 1
                self._answered_at = time.monotonic()
            head = {"id": frame.id, "status": result.status, "type": result.media_type, "size": len(result.body)}
            async with writing:
                await relay.write(orjson.dumps(head) + b"\n" + result.body)
            places.release()

        while await places.acquire():
            try:
                frame = _Frame.model_validate_json(await relay.stdout.readline())
                body = await relay.stdout.readexactly(frame.size)
            except (ValueError, EOFError):
                raise AgentFailure(
                    "the model gateway's relay was ended or disturbed from inside the environment"
                ) from None
            self._start(answer(frame, body))

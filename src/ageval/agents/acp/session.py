"""One running ACP agent, and its one session."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from acp import PROTOCOL_VERSION, RequestError
from acp.connection import Connection
from pydantic import ValidationError

from ageval.agents.acp.pipe import Pipe
from ageval.agents.acp.recorder import Recorder
from ageval.agents.acp.updates import PermissionRequest, Reply
from ageval.agents.outside import with_last_words
from ageval.environments.output import Capture
from ageval.environments.protocol import Process
from ageval.errors import AgentFailure, AttemptError
from ageval.version import __version__

START_SECONDS = 120
_EXIT_SECONDS = 2
_AUTHENTICATION_REQUIRED = -32000


class Session:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._recorder: Recorder | None = None
        self._id: str | None = None
        self._stderr = Capture(4000)
        self._draining = asyncio.create_task(self._stderr.drain(process.stderr))
        self._pipe = Pipe(process, self._note)
        self._connection = Connection(self._answer, self._pipe)

    async def begin(self, cwd: str) -> None:
        """Until it has been given its task, an agent's failure is a fault in the set-up."""
        client = {"name": "ageval", "version": __version__}
        try:
            async with asyncio.timeout(START_SECONDS):
                hello = await self._ask(
                    "initialize", protocolVersion=PROTOCOL_VERSION, clientCapabilities={}, clientInfo=client
                )
                if hello.protocol_version != PROTOCOL_VERSION:
                    raise AgentFailure(f"the agent speaks ACP version {hello.protocol_version}, not {PROTOCOL_VERSION}")
                self._id = (await self._ask("session/new", cwd=cwd, mcpServers=[])).session_id
        except TimeoutError:
            cause = with_last_words(f"the agent did not answer in ACP within {START_SECONDS} s", self._stderr.text)
            raise AttemptError("agent_start_failed", cause) from None
        except AgentFailure as failure:
            raise AttemptError("agent_start_failed", failure.reason) from None

    async def prompt(
        self, text: str, recorder: Recorder, *, idle_seconds: float | None, last_busy: Callable[[], float]
    ) -> str | None:
        """The reason why the agent stopped. Time until `last_busy()` does not count as idle."""
        self._recorder, began = recorder, time.monotonic()
        self._pipe.begin_turn()
        asking = asyncio.create_task(
            self._ask("session/prompt", sessionId=self._id, prompt=[{"type": "text", "text": text}])
        )
        try:
            while idle_seconds is not None and not asking.done():
                left = max(began, self._pipe.heard_at, last_busy()) + idle_seconds - time.monotonic()
                if left <= 0:
                    raise AgentFailure(f"the agent was silent for {idle_seconds:g} s", limit="idle_timeout_seconds")
                await asyncio.wait([asking], timeout=left)
            return (await asking).stop_reason
        finally:
            self._recorder = None
            asking.cancel()

    async def close(self) -> None:
        await self._connection.close()
        self._draining.cancel()

    async def _ask(self, method: str, **parameters: Any) -> Reply:
        try:
            return Reply.model_validate(await self._connection.send_request(method, parameters))
        except ValidationError:
            raise AgentFailure(f"the agent's answer to {method} is not valid ACP") from None
        except RequestError as error:
            cause = with_last_words(f"the agent answered {method} with an error", f"{error} {error.data or ''}")
            if error.code == _AUTHENTICATION_REQUIRED and "uthenticat" in str(error):
                raise AttemptError("agent_start_failed", cause) from None
            raise AgentFailure(cause) from None
        except ConnectionError:
            raise self._pipe.failure or await self._ending() from None

    async def _ending(self) -> AgentFailure:
        reason = "the agent closed its output"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                reason = f"the agent exited with code {await self._process.wait()}"
                await asyncio.wait([self._draining])
        return AgentFailure(with_last_words(f"{reason} before it had answered", self._stderr.text))

    def _note(self, update: object) -> None:
        if self._recorder:
            self._recorder.note(update)

    async def _answer(self, method: str, parameters: Any, _is_notification: bool) -> dict[str, Any]:
        """We offer no files and no terminal: the agent is already where the work is."""
        if method != "session/request_permission":
            raise RequestError.method_not_found(method)
        request = PermissionRequest.model_validate(parameters)
        try:
            allowed = self._recorder is not None and self._recorder.permits(request.tool_call)
        except AgentFailure as failure:
            self._pipe.failure = failure
            await self._process.kill()
            allowed = False
        # Allowing a tool for good would let later calls pass the deny rules unasked, so that is the last choice.
        for kind in ("allow_once", "allow_always") if allowed else ("reject_once", "reject_always"):
            if option := next((each for each in request.options if each.kind == kind), None):
                return {"outcome": {"outcome": "selected", "optionId": option.option_id}}
        return {"outcome": {"outcome": "cancelled"}}

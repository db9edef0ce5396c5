"""JSON-RPC lines over a process's stdio, within limits that the ACP library does not keep."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import orjson

from ageval.environments.protocol import Process
from ageval.errors import AgentFailure
from ageval.models.wire import MAX_DEPTH, nests_deeper_than

MAX_BYTES = 32 << 20
MAX_LINES = 200_000


class Pipe:
    """An ACP `Transport`. Updates go straight to `on_update`: the library's handlers could finish out of order."""

    def __init__(self, process: Process, on_update: Callable[[object], None]) -> None:
        self.heard_at = time.monotonic()
        self.failure: AgentFailure | None = None
        """Why we stopped listening."""
        self._process = process
        self._on_update = on_update
        self._lines: deque[bytes] = deque()
        self._unfinished = bytearray()
        self._bytes_left, self._lines_left = MAX_BYTES, MAX_LINES

    def begin_turn(self) -> None:
        self._bytes_left, self._lines_left = MAX_BYTES, MAX_LINES

    async def send(self, message: dict[str, Any]) -> None:
        await self._process.write(orjson.dumps(message) + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        try:
            while (line := await self._next_line()) is not None:
                if (message := _message_in(line)) is None:
                    continue
                self.heard_at = time.monotonic()
                if "id" in message:
                    return message
                if message.get("method") == "session/update" and isinstance(message.get("params"), dict):
                    self._on_update(message["params"].get("update"))
        except AgentFailure as failure:
            self.failure = failure
        return None

    async def close(self) -> None:
        await self._process.kill()

    async def _next_line(self) -> bytes | None:
        while not self._lines:
            if not (chunk := await self._process.stdout.read(1 << 16)):
                return None
            *ends, rest = chunk.split(b"\n")
            self._bytes_left -= len(chunk)
            self._lines_left -= len(ends)
            if self._bytes_left < 0 or self._lines_left < 0:
                raise AgentFailure(f"the agent printed over {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines in one turn")
            if ends:
                ends[0] = bytes(self._unfinished) + ends[0]
                self._unfinished.clear()
            self._lines.extend(ends)
            self._unfinished += rest
        return self._lines.popleft()


def _message_in(line: bytes) -> dict[str, Any] | None:
    """None for anything else, such as a banner."""
    try:
        message = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(message, dict) or nests_deeper_than(MAX_DEPTH, message):
        return None
    if not isinstance(message.get("error", {}), dict):
        message["error"] = {"message": str(message["error"])}
    return message

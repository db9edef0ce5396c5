"""Lines of JSON to and from the host, on descriptors that nothing else in the process, or started by it, has."""

from __future__ import annotations

import _thread
import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Channel:
    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        # From here on, printing goes to the log and can never be taken for a verdict.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = _thread.allocate_lock()
        self._waiting: dict[int, Callable[[dict[str, Any]], object]] = {}
        self._requests = 0
        self.job: dict[str, Any] = json.loads(self._incoming.readline())
        _thread.start_new_thread(self._listen, ())

    def send(self, message: dict[str, Any], on_reply: Callable[[dict[str, Any]], object] | None = None) -> None:
        with self._sending:
            self._requests += 1
            line = json.dumps({**message, "id": self._requests}).encode() + b"\n"
            if on_reply:
                self._waiting[self._requests] = on_reply
            self._outgoing.write(line)
            self._outgoing.flush()

    def _listen(self) -> None:
        for line in self._incoming:
            reply = json.loads(line)
            self._waiting.pop(reply["id"])(reply)
        # The host is gone, and nobody else would end this process or its children.
        os.killpg(0, 9)


_channel: Channel | None = None


def connect() -> Channel:
    global _channel
    _channel = Channel()
    return _channel


def call(method: str, **parameters: Any) -> Any:
    """Ask the host, and wait."""
    import queue

    replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    _connected().send({"method": method, "parameters": parameters}, replies.put)
    return _result(replies.get())


async def call_async(method: str, **parameters: Any) -> Any:
    import asyncio
    import concurrent.futures

    reply: concurrent.futures.Future[dict[str, Any]] = concurrent.futures.Future()
    reply.set_running_or_notify_cancel()
    _connected().send({"method": method, "parameters": parameters}, reply.set_result)
    return _result(await asyncio.wrap_future(reply))


def _connected() -> Channel:
    if _channel is None:
        raise RuntimeError("this works only in a `run.py` or an evaluator that ageval started")
    return _channel


def _result(reply: dict[str, Any]) -> Any:
    if "refusal" in reply:
        raise RuntimeError(reply["refusal"])
    return reply["result"]

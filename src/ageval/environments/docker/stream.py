"""The engine's two-way connection to a process's standard streams."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from ageval.environments.docker.engine import in_thread

STDOUT, STDERR = 1, 2
_HEADER = struct.Struct(">BxxxI")
_FRAMES_AHEAD = 16


class Stream:
    """Read by a thread, because the SDK's connection may be TLS or SSH, which the event loop cannot adopt.

    It is also the transport of the `StreamReader`s that it feeds, which pause it while they are full.
    """

    def __init__(self, connection: Any, on_frame: Callable[[int, bytes], None], on_end: Callable[[], None]) -> None:
        self._connection = connection
        self._socket = getattr(connection, "_sock", connection)
        self._socket.settimeout(None)
        self._on_frame = on_frame
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._flowing = threading.Event()
        self._flowing.set()
        self._room = threading.Semaphore(_FRAMES_AHEAD)
        self._writing = asyncio.Lock()
        threading.Thread(target=self._read_frames, daemon=True).start()

    def new_reader(self) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        reader.set_transport(self)  # type: ignore[arg-type]
        return reader

    def pause_reading(self) -> None:
        self._flowing.clear()

    def resume_reading(self) -> None:
        self._flowing.set()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            with contextlib.suppress(OSError):
                if rest := data[self._send_at_once(data) :]:
                    await in_thread(lambda: self._socket.sendall(rest))

    def close_input(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.resume_reading()

    def _send_at_once(self, data: bytes) -> int:
        try:
            return self._socket.send(data, socket.MSG_DONTWAIT) if type(self._socket) is socket.socket else 0
        except BlockingIOError:
            return 0

    def _read_frames(self) -> None:
        buffer = bytearray()
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            with contextlib.suppress(OSError):
                while self._flowing.wait() and (data := self._socket.recv(1 << 18)):
                    buffer += data
                    while len(buffer) >= _HEADER.size:
                        stream, size = _HEADER.unpack_from(buffer)
                        if len(buffer) < (end := _HEADER.size + size):
                            break
                        self._room.acquire()
                        self._loop.call_soon_threadsafe(self._deliver, stream, bytes(buffer[_HEADER.size : end]))
                        del buffer[:end]
            self._loop.call_soon_threadsafe(self._end)

    def _deliver(self, stream: int, data: bytes) -> None:
        self._room.release()
        self._on_frame(stream, data)

    def _end(self) -> None:
        self._on_end()
        # The SDK hangs its HTTP response on the connection, and only closing both gives up the descriptor.
        for part in (getattr(self._connection, "_response", None), self._connection, self._socket):
            with contextlib.suppress(OSError, ValueError):
                if part is not None:
                    part.close()

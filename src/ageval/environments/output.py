"""Reading what programs print, in bounded memory."""

from __future__ import annotations

import asyncio
import uuid

CHUNK = 1 << 16
_CODE_DIGITS = 3


class Capture:
    """Keeps the first and the last `limit / 2` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._cut += excess

    async def drain(self, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(CHUNK):
            self.add(data)

    @property
    def truncated(self) -> bool:
        return self._cut > 0

    @property
    def text(self) -> str:
        gap = f"\n[... {self._cut:,} bytes cut ...]\n".encode() if self._cut else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def new_marker() -> str:
    return uuid.uuid4().hex


def print_marker(marker: str, code: str = "0") -> str:
    """Shell text that prints what `UntilMarker` looks for."""
    return f"printf '\\036%s%0{_CODE_DIGITS}d' {marker} {code}"


class UntilMarker:
    """Finds where one command's output ends, in a stream that outlives it."""

    def __init__(self, marker: str) -> None:
        self._marker = b"\x1e" + marker.encode()
        self.rest = b""
        """Held back because the marker may start in it; once `code` is set, what followed the marker."""
        self.code: int | None = None

    def feed(self, data: bytes) -> bytes:
        """The part of the stream so far that is surely the command's."""
        data = self.rest + data
        start = data.find(self._marker)
        if start < 0:
            start = data.rfind(b"\x1e", -len(self._marker))
            if start < 0 or not self._marker.startswith(data[start:]):
                start = len(data)
        digits = start + len(self._marker)
        code = data[digits : digits + _CODE_DIGITS]
        if len(code) < _CODE_DIGITS:
            self.rest = data[start:]
        else:
            self.code, self.rest = int(code) if code.isdigit() else 255, data[digits + _CODE_DIGITS :]
        return data[:start]


async def read_line(reader: asyncio.StreamReader, longest: int) -> bytes | None:
    """A whole line, however far past the reader's own limit. Empty at the end of the stream; None if it is too long."""
    line = bytearray()
    while len(line) <= longest:
        try:
            return bytes(line + await reader.readuntil(b"\n"))
        except asyncio.LimitOverrunError as overrun:
            line += await reader.readexactly(overrun.consumed)
        except asyncio.IncompleteReadError:
            return b""
    return None

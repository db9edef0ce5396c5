"""Runs single commands and long-lived shells in any environment, and reads their output in bounded memory."""

import asyncio
import posixpath
import shlex
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ageval.environments.cleanup import scratch_folder
from ageval.environments.protocol import Command, Environment, Process
from ageval.errors import AttemptError

MAX_OUTPUT_BYTES = 256 << 10
TIMED_OUT = 124
MAX_SHELL_OUTPUT_BYTES = 64 << 10
_EXIT_SECONDS = 5
"""How long a shell may take to exit. Docker keeps its streams open for two seconds if a background job has them."""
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


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool = False
    timed_out: bool = False

    @classmethod
    def of(cls, exit_code: int | None, stdout: Capture, stderr: Capture) -> Self:
        """Build the result of a command. An exit code of None means that it timed out."""
        code = TIMED_OUT if exit_code is None else exit_code
        return cls(code, stdout.text, stderr.text, stdout.truncated or stderr.truncated, exit_code is None)

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


async def run(
    environment: Environment, command: Command, *, stdin: bytes = b"", timeout: float | None = None
) -> Completed:
    """Run a command to its end. When time is up, or the caller is cancelled, it is killed with its children."""
    process = await environment.spawn(command)
    stdout, stderr = Capture(MAX_OUTPUT_BYTES), Capture(MAX_OUTPUT_BYTES)
    reading = asyncio.gather(stdout.drain(process.stdout), stderr.drain(process.stderr))
    code = None
    try:
        async with asyncio.timeout(timeout):
            await process.write(stdin)
            if command.needs_eof:
                process.close_stdin()
            code = await process.wait()
    except TimeoutError:
        pass
    finally:
        if code is None:
            await process.kill()
        await reading
    return Completed.of(code, stdout, stderr)


async def read_file(environment: Environment, path: str) -> bytes | None:
    """Return the content of a regular file, or None if there is none. A relative path starts at the workspace."""
    with scratch_folder() as scratch:
        copy = scratch / "copy"
        await environment.get(posixpath.join(environment.layout.workspace, path), copy)
        return copy.read_bytes() if copy.is_file() else None


class ShellEnded(Exception):
    """The shell is gone, and the next command gets a new one. `completed` holds the output up to that point."""

    def __init__(self, completed: Completed) -> None:
        self.completed = completed


class ShellTimeout(ShellEnded):
    pass


class ShellDied(ShellEnded):
    pass


class Shell:
    """One bash process for many commands, so that variables and the current folder carry over.

    `prelude` runs each time bash starts. It may shadow a builtin with a function, but must not disable `eval` or
    `printf`.
    """

    def __init__(
        self,
        environment: Environment,
        *,
        cwd: str | None = None,
        variables: Mapping[str, str] | None = None,
        prelude: str = "",
    ) -> None:
        self._environment = environment
        self._command = Command(["bash", "--noprofile", "--norc"], cwd, variables or {}, needs_eof=False)
        self._prelude = prelude
        self._process: Process | None = None
        self._has_started = False
        self._unread = [b"", b""]
        self._one_at_a_time = asyncio.Lock()

    async def run(self, command: str, *, timeout: float | None = None) -> Completed:
        async with self._one_at_a_time:
            if self._process is None:
                await self._start()
            return await self._run(command, timeout)

    async def close(self) -> None:
        """Exit the shell. Background jobs keep running, as they do when a user logs out."""
        process, self._process = self._process, None
        if process is None:
            return
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await process.write(b"\\builtin exit\n")
                await asyncio.gather(Capture(0).drain(process.stdout), Capture(0).drain(process.stderr))
                await process.wait()
        except TimeoutError:
            await process.kill()

    async def _start(self) -> None:
        self._process = await self._environment.spawn(self._command)
        self._unread = [b"", b""]
        # The markers have descriptors of their own, which a command's `exec >file` leaves alone.
        await self._process.write(b"exec 98>&1 99>&2\n")
        try:
            await self._run(self._prelude, None)
        except ShellDied as died:
            if self._has_started:
                raise
            message = f"bash did not start, and the agent's shell needs it: {died.completed.output.strip()}"
            raise AttemptError("environment_start_failed", message) from None
        self._has_started = True

    async def _run(self, command: str, timeout: float | None) -> Completed:
        process, self._process = self._process, None
        assert process is not None
        marker = new_marker()
        # Through `eval`, an unclosed quote is a syntax error instead of a shell that waits for more.
        script = (
            f"\\builtin eval {shlex.quote(command)} </dev/null 98>&- 99>&-; "
            f"{{ \\builtin {print_marker(marker, '$?')} >&98; \\builtin {print_marker(marker)} >&99; }} 2>/dev/null\n"
        )
        stdout, stderr = Capture(MAX_SHELL_OUTPUT_BYTES), Capture(MAX_SHELL_OUTPUT_BYTES)
        try:
            async with asyncio.timeout(timeout):
                await process.write(script.encode(errors="replace"))
                code, _ = await asyncio.gather(
                    self._read(0, process.stdout, marker, stdout), self._read(1, process.stderr, marker, stderr)
                )
                if code is None:
                    raise ShellDied(Completed.of(await process.wait(), stdout, stderr))
                self._process = process
                return Completed.of(code, stdout, stderr)
        except TimeoutError:
            raise ShellTimeout(Completed.of(None, stdout, stderr)) from None
        finally:
            if self._process is None:
                await process.kill()

    async def _read(self, stream: int, reader: asyncio.StreamReader, marker: str, capture: Capture) -> int | None:
        until = UntilMarker(marker)
        capture.add(until.feed(self._unread[stream]))
        while until.code is None and (data := await reader.read(CHUNK)):
            capture.add(until.feed(data))
        self._unread[stream] = until.rest
        return until.code


def new_marker() -> str:
    return uuid.uuid4().hex


def print_marker(marker: str, code: str = "0") -> str:
    """Return a shell command that prints the marker and exit code that `UntilMarker` looks for."""
    return f"printf '\\036%s%0{_CODE_DIGITS}d' {marker} {code}"


class UntilMarker:
    """Finds the end of one command's output in a stream that several commands share."""

    def __init__(self, marker: str) -> None:
        self._marker = b"\x1e" + marker.encode()
        self.rest = b""
        """Bytes that may be the start of the marker. Once `code` is set, the bytes that followed the marker."""
        self.code: int | None = None

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes of the stream, and return those that are certainly the command's output."""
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


async def read_line(reader: asyncio.StreamReader, max_bytes: int) -> bytes | None:
    """Read one line, even if it is longer than the reader's own limit.

    Return empty bytes at the end of the stream, and None if the line is longer than `max_bytes`.
    """
    line = bytearray()
    while len(line) <= max_bytes:
        try:
            return bytes(line + await reader.readuntil(b"\n"))
        except asyncio.LimitOverrunError as overrun:
            line += await reader.readexactly(overrun.consumed)
        except asyncio.IncompleteReadError:
            return b""
    return None

"""One bash that lasts across commands, so that variables and the current folder carry over."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import Mapping

from ageval.environments.commands import Completed
from ageval.environments.output import CHUNK, Capture, UntilMarker, new_marker, print_marker
from ageval.environments.protocol import Command, Environment, Process
from ageval.errors import AttemptError

OUTPUT_LIMIT = 64 << 10
_EXIT_SECONDS = 5
"""Docker holds the streams open for two seconds if a background job has them."""


class ShellEnded(Exception):
    """The next command gets a new shell. `completed` holds what was printed until the end."""

    def __init__(self, completed: Completed) -> None:
        self.completed = completed


class ShellTimeout(ShellEnded):
    pass


class ShellDied(ShellEnded):
    pass


class Shell:
    """`prelude` runs at each start. It may shadow a builtin with a function, but not disable `eval` or `printf`."""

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
        """Leaves background jobs running, as a user who logs out would."""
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
        stdout, stderr = Capture(OUTPUT_LIMIT), Capture(OUTPUT_LIMIT)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await process.write(script.encode(errors="replace"))
                    code, _ = await asyncio.gather(
                        self._read(0, process.stdout, marker, stdout), self._read(1, process.stderr, marker, stderr)
                    )
                    if code is None:
                        raise ShellDied(Completed.of(await process.wait(), stdout, stderr))
                    self._process = process
                    return Completed.of(code, stdout, stderr)
            raise ShellTimeout(Completed.of(None, stdout, stderr))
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

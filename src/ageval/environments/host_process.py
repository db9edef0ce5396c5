"""A `Process` on this machine, in a session of its own."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ageval.environments.protocol import IN_FOLDER

_LAST_OUTPUT_SECONDS = 0.2


class HostProcess(asyncio.SubprocessProtocol):
    """Unlike asyncio's own process class, it does not wait for background children that hold its pipes."""

    def __init__(self) -> None:
        self.stdout = asyncio.StreamReader()
        self.stderr = asyncio.StreamReader()
        self._open = {1: self.stdout, 2: self.stderr}
        self._exited = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    @classmethod
    async def start(cls, argv: Sequence[str], cwd: str, variables: Mapping[str, str]) -> HostProcess:
        # Through `sh`, a missing program or folder is an exit code and a message, as it is in a container.
        launch = ["/bin/sh", "-c", IN_FOLDER, cwd, *argv]
        loop = asyncio.get_running_loop()
        _, process = await loop.subprocess_exec(cls, *launch, env=variables, start_new_session=True)
        return process

    @property
    def has_exited(self) -> bool:
        return self._exited.is_set()

    async def write(self, data: bytes) -> None:
        if not self._pipe(0).is_closing():
            self._pipe(0).write(data)
            await self._writable.wait()

    def close_stdin(self) -> None:
        self._pipe(0).close()

    async def wait(self) -> int:
        await self._exited.wait()
        code = self._transport.get_returncode() or 0
        return 128 - code if code < 0 else code

    async def kill(self) -> None:
        # Once the process has been reaped its id may be anyone's, unless a child, holding a pipe, keeps the group.
        if not self.has_exited or self._open:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)
        await self._exited.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        for descriptor, reader in self._open.items():
            reader.set_transport(self._pipe(descriptor))

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if reader := self._open.get(fd):
            reader.feed_data(cast(bytes, data))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 0:
            self._writable.set()
        elif reader := self._open.pop(fd, None):
            reader.feed_eof()
        self._close_if_done()

    def process_exited(self) -> None:
        self._exited.set()
        self._writable.set()
        for descriptor in self._open:
            self._pipe(descriptor).resume_reading()
        self._close_if_done()
        if self._open:
            asyncio.get_running_loop().call_later(_LAST_OUTPUT_SECONDS, self._transport.close)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _close_if_done(self) -> None:
        if self.has_exited and not self._open:
            self._transport.close()

    def _pipe(self, descriptor: int) -> Any:
        return self._transport.get_pipe_transport(descriptor)

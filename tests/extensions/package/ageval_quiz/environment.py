"""Runs commands in a temporary folder on this machine. It isolates nothing."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil

from ageval.extensions import (
    AttemptError,
    Capabilities,
    Command,
    Entry,
    Environment,
    EnvironmentProvider,
    EnvironmentSpec,
    Isolation,
    Layout,
    Process,
    RefusedOutput,
    TransferFailed,
    receive_files,
    send_files,
)

MARK = "QUIZ_FOLDER"
"""Every command inherits this variable, by which even a process that has left its session is found."""
LAST_OUTPUT_SECONDS = 0.2


class Child:
    """A process whose streams end soon after it does, even if a background job still holds them."""

    def __init__(self) -> None:
        # A stream that never pauses has lost nothing when its pipe is closed.
        self.stdout = asyncio.StreamReader(limit=sys.maxsize)
        self.stderr = asyncio.StreamReader(limit=sys.maxsize)
        self._pipes: list[asyncio.ReadTransport] = []

    async def start(self, argv: list[str], variables: dict[str, str]) -> None:
        out, err = await self._pipe_to(self.stdout), await self._pipe_to(self.stderr)
        try:
            self._process = await asyncio.create_subprocess_exec(
                *argv, env=variables, stdin=asyncio.subprocess.PIPE, stdout=out, stderr=err, start_new_session=True
            )
        finally:
            os.close(out)
            os.close(err)
        self._exit = asyncio.ensure_future(self._watch())

    async def write(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            if not self._process.stdin.is_closing():
                self._process.stdin.write(data)
                await self._process.stdin.drain()

    def close_stdin(self) -> None:
        self._process.stdin.close()

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)

    async def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self.wait()

    async def _pipe_to(self, stream: asyncio.StreamReader) -> int:
        reading, writing = os.pipe()
        protocol = asyncio.StreamReaderProtocol(stream)
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(reading, "rb"))
        self._pipes.append(pipe)
        return writing

    async def _watch(self) -> int:
        code = await self._process.wait()
        for pipe in self._pipes:
            asyncio.get_running_loop().call_later(LAST_OUTPUT_SECONDS, pipe.close)
        return 128 - code if code < 0 else code


class Folder:
    python = sys.executable
    host_workspace = None

    def __init__(self, spec: EnvironmentSpec) -> None:
        root = os.path.realpath(tempfile.mkdtemp(prefix="quiz-"))
        self.layout = Layout(root, f"{root}/workspace")
        self.isolation = Isolation(environment=spec.kind, network="host")
        self._variables = {"PATH": os.environ["PATH"], **self.layout.variables(), **spec.variables}
        self._children: list[Child] = []
        for folder in (self.layout.workspace, self.layout.artifacts, self.layout.home):
            Path(folder).mkdir()

    async def spawn(self, command: Command) -> Process:
        argv = ["/bin/sh", "-c", 'cd "$0" || exit 126; exec "$@"', command.cwd or self.layout.workspace, *command.argv]
        child = Child()
        await child.start(argv, {**self._variables, **command.variables, MARK: self.layout.root})
        self._children.append(child)
        return child

    async def put(self, entries: Iterable[Entry], folder: str) -> None:
        try:
            await send_files(self.spawn, entries, folder)
        except TransferFailed as error:
            raise AttemptError("environment_upload_failed", f"cannot write to {folder}: {error}") from None

    async def get(self, path: str, into: Path) -> list[RefusedOutput]:
        try:
            return await receive_files(self.spawn, path, into)
        except TransferFailed as error:
            return [RefusedOutput(path="", reason=f"could not be read ({error})")]

    async def stop_processes(self) -> None:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.layout.root:
                    process.kill()
        while self._children:
            await self._children.pop().kill()

    async def close(self) -> None:
        await self.stop_processes()
        shutil.rmtree(self.layout.root, ignore_errors=True)


async def start(spec: EnvironmentSpec) -> Environment:
    return Folder(spec)


FOLDER = EnvironmentProvider(start=start, capabilities=Capabilities(host_folders=False))

"""A folder on this machine, with no isolation at all."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from ageval.environments import leftovers, transfer
from ageval.environments.host_process import HostProcess
from ageval.environments.protocol import (
    Capabilities,
    Command,
    EnvironmentProvider,
    EnvironmentSpec,
    Layout,
    Process,
    Resources,
)
from ageval.errors import AttemptError
from ageval.files import Entry, remove_tree
from ageval.records.models import Isolation, RefusedOutput

INHERITED = ("PATH", "LANG", "LC_ALL", "TMPDIR", "USER", "SHELL")
"""No other variable is passed on, so no key is."""
_TAR_SKIPPED_SOME = (1, 2)


class LocalEnvironment:
    python = sys.executable

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec = spec
        self._root = leftovers.new_scratch_folder()
        self._processes: list[HostProcess] = []
        self.host_workspace: Path | None = spec.host_workspace or self._root / "workspace"
        self.layout = Layout(str(self._root), str(self.host_workspace))
        self.isolation = Isolation(environment="local", network="host")
        for folder in (self.layout.workspace, self.layout.artifacts, self.layout.home):
            Path(folder).mkdir(parents=True, exist_ok=True)

    async def spawn(self, command: Command) -> Process:
        limited = _within(self._spec.resources, command.argv)
        process = await self._start(command, limited, {**self._spec.variables, **command.variables})
        self._processes.append(process)
        return process

    async def put(self, entries: Iterable[Entry], folder: str) -> None:
        try:
            if entries := list(entries):
                await transfer.send(self._spawn_own, entries, folder)
        except transfer.TransferFailed as error:
            raise AttemptError("environment_upload_failed", f"cannot write to {folder}: {error}") from None

    async def get(self, path: str, into: Path) -> list[RefusedOutput]:
        try:
            return await transfer.receive(self._spawn_own, path, into, tolerated=_TAR_SKIPPED_SOME)
        except transfer.TransferFailed as error:
            return [RefusedOutput(path="", reason=f"could not be read ({error})")]

    async def stop_processes(self) -> None:
        processes, self._processes = self._processes, []
        if processes:
            await asyncio.gather(*(process.kill() for process in processes))
            leftovers.kill_marked(self._root.name.__eq__)

    async def close(self) -> None:
        await self.stop_processes()
        await asyncio.to_thread(remove_tree, self._root)

    async def _spawn_own(self, command: Command) -> Process:
        """For our own programs, which the task's limits and PATH must not hinder."""
        return await self._start(command, command.argv, {})

    async def _start(self, command: Command, argv: Sequence[str], variables: dict[str, str]) -> HostProcess:
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        variables = inherited | self.layout.variables() | variables | {leftovers.MARK: self._root.name}
        return await self._launch(argv, command.cwd or self.layout.workspace, variables)

    async def _launch(self, argv: Sequence[str], cwd: str, variables: dict[str, str]) -> HostProcess:
        return await HostProcess.start(argv, cwd, variables)


def _within(resources: Resources, argv: Sequence[str]) -> Sequence[str]:
    limits = {"-t": resources.cpu_seconds, "-v": (resources.memory_mb or 0) << 10, "-u": resources.max_processes}
    settings = "".join(f"ulimit {flag} {value}; " for flag, value in limits.items() if value)
    return ["bash", "-c", f'{settings}exec "$@"', "bash", *argv] if settings else argv


async def start(spec: EnvironmentSpec) -> LocalEnvironment:
    return LocalEnvironment(spec)


PROVIDER = EnvironmentProvider(start=start, capabilities=Capabilities())

"""One container as an `Environment`.

Files and commands go over the console when it is free and can be believed. The engine's API does the same work more
slowly, and is the answer to whatever the image lacks or the agent has broken.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import posixpath
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from docker.errors import APIError, NotFound

from ageval.environments import archive, commands, transfer
from ageval.environments.docker import settings
from ageval.environments.docker.engine import api, failing_as, in_thread
from ageval.environments.docker.processes import Console, attach_exec, exec_argv
from ageval.environments.protocol import Command, EnvironmentSpec, Layout, Process
from ageval.errors import AttemptError
from ageval.files import Entry
from ageval.records.models import Isolation, RefusedOutput

_CONSOLE_NEEDS = ("setsid", "env", "head", "cat", "tar")
_ANSWER_SECONDS = 10
_ENDED_FROM_OUTSIDE = (137, 143, 255)
_KILL_ALL = "kill -9 -1 2>/dev/null; :"
# After the name in /proc/*/stat come the state, the parent, the group and the session.
_EACH_PROCESS = 'for file in /proc/[0-9]*/stat; do line=$(cat "$file" 2>/dev/null) || continue; set -- ${line##*) }'
_LIST_SESSIONS = f'{_EACH_PROCESS}; [ "$4" = $$ ] || echo "$4"; done'
# Every exec starts a session, and no process can join an older one.
_KILL_OTHER_SESSIONS = f"""spared=" 1 $1 $$ "; again=1
while [ "$again" ]; do again=; {_EACH_PROCESS}
case "$spared" in *" $4 "*) ;; *) [ "$1" = Z ] || ! kill -9 "${{line%% *}}" 2>/dev/null || again=1;; esac
done; done"""


@dataclass(frozen=True)
class Launched:
    container_id: str
    image_id: str
    layout: Layout
    remove: Callable[[], None]
    console: Any = None
    """The connection to the container's console, if it has one."""
    services: Mapping[str, str] = field(default_factory=dict)
    """The ids of the containers beside it, by their names in Compose."""


class DockerEnvironment:
    python = "python3"

    def __init__(self, spec: EnvironmentSpec, launched: Launched) -> None:
        self._id = launched.container_id
        self._launched = launched
        self._as_built = spec.keep_image_defaults
        self._user = self._owner = settings.user_of(spec)
        self._console = Console(launched.console, self._kill_group) if launched.console else None
        self._only_ours_ran = self._console is not None
        self._spared: list[str] = []
        self._closed = False
        self.host_workspace = spec.host_workspace
        self.layout = launched.layout
        self.isolation = Isolation(
            environment="docker", network=spec.network, image_id=launched.image_id, container_id=self._id
        )

    def as_user(self, user: str | None) -> Self:
        view = copy.copy(self)
        view._user = view._owner = user
        view._console, view._only_ours_ran = None, False
        return view

    def service(self, name: str) -> Self:
        if name == "main":
            return self
        if name not in self._launched.services:
            raise AttemptError("environment_collect_failed", f"there is no Compose service {name!r}")
        view = self.as_user(None)
        view._id, view.layout = self._launched.services[name], Layout("/", ".")
        return view

    async def make_layout(self) -> None:
        folders = (self.layout.workspace, self.layout.artifacts, self.layout.home)
        if console := self._free_console():
            writable = " && ".join(f"[ -w {shlex.quote(folder)} ]" for folder in (self.layout.root, *folders))
            if not await console.ask(" && ".join(f"command -v {name}" for name in _CONSOLE_NEEDS), _ANSWER_SECONDS):
                console.retire()
            elif await console.ask(f"mkdir -p {shlex.join(folders)} && {writable}", _ANSWER_SECONDS):
                return
        open_to_all = (self.layout.root, self.layout.artifacts, self.layout.home)
        await self._put_by_api([Entry(folder[1:], "folder", mode=0o1777) for folder in open_to_all], "/")
        parent, name = posixpath.split(self.layout.workspace.rstrip("/"))
        if name and not self._as_built:
            await self._put_by_api([Entry(name, "folder")], parent)

    async def spare_running_processes(self) -> None:
        listed = await commands.run(self, Command(["sh", "-c", _LIST_SESSIONS], cwd="/"), timeout=_ANSWER_SECONDS)
        self._spared[:] = listed.stdout.split()

    async def spawn(self, command: Command) -> Process:
        self._only_ours_ran = False
        return await self._spawn(command)

    async def put(self, entries: Iterable[Entry], folder: str) -> None:
        if not (entries := list(entries)):
            return
        if self._only_ours_ran and self._free_console():
            with contextlib.suppress(transfer.TransferFailed):
                await transfer.send(self._spawn, entries, folder)
                return
        await self._put_by_api(entries, folder)

    async def get(self, path: str, into: Path) -> list[RefusedOutput]:
        if self._only_ours_ran and self._free_console():
            with contextlib.suppress(transfer.TransferFailed):
                return await transfer.receive(self._spawn, path, into)
        return await in_thread(lambda: self._get_by_api(path, into))

    async def stop_processes(self) -> None:
        if self._only_ours_ran:
            return
        if (console := self._free_console()) and await console.ask(_KILL_ALL, _ANSWER_SECONDS):
            self._only_ours_ran = True
            return
        script = _KILL_OTHER_SESSIONS if self._as_built else _KILL_ALL
        command = Command(["sh", "-c", script, "sh", " ".join(self._spared)], "/", user="0" if self._as_built else None)
        stopped = await commands.run(self, command, timeout=_ANSWER_SECONDS)
        if stopped.exit_code != 0:
            # Nothing more can be started, as after a fork bomb. Files can still be read from a stopped container.
            await in_thread(self._restart)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            await asyncio.shield(in_thread(self._remove))
        finally:
            if self._console:
                self._console.close()

    def _free_console(self) -> Console | None:
        return self._console if self._console and self._console.is_free else None

    async def _spawn(self, command: Command) -> Process:
        cwd = command.cwd or self.layout.workspace
        if not command.needs_eof and command.user is None and (console := self._free_console()):
            return await console.spawn(command.argv, cwd, command.variables)
        exec_id, connection = await in_thread(lambda: self._start_exec(command, cwd))
        return await attach_exec(
            connection,
            lambda group: self._kill_group(group, command.user),
            lambda: in_thread(lambda: self._exit_code(exec_id)),
        )

    async def _kill_group(self, group: int, user: str | None = None) -> None:
        command = Command(["sh", "-c", f"kill -9 -{group} {group}"], cwd="/", user=user)
        process = await self._spawn(command)
        await process.wait()

    def _start_exec(self, command: Command, cwd: str) -> tuple[str, Any]:
        def create() -> str:
            argv, user = exec_argv(command.argv, cwd), command.user or self._user or ""
            made = api().exec_create(self._id, argv, stdin=True, user=user, environment=dict(command.variables))
            return str(made["Id"])

        with failing_as("environment_lost"):
            try:
                exec_id = create()
            except APIError as error:
                if error.status_code != 409:
                    raise
                self._revive()
                exec_id = create()
            return exec_id, api().exec_start(exec_id, socket=True)

    def _exit_code(self, exec_id: str) -> int:
        with failing_as("environment_lost"):
            # The streams can end a moment before the process does, or long before if it closed them itself.
            while (state := api().exec_inspect(exec_id))["Running"] or state["ExitCode"] is None:
                time.sleep(0.01)
        return int(state["ExitCode"])

    def _revive(self) -> None:
        """The agent may bring its container down, by using up the memory, but that must not earn it another try."""
        state = api().inspect_container(self._id)["State"]
        if state["ExitCode"] in _ENDED_FROM_OUTSIDE and not state["OOMKilled"]:
            raise AttemptError("environment_lost", "the container was stopped from outside")
        api().start(self._id)

    def _restart(self) -> None:
        with failing_as("environment_lost"):
            api().restart(self._id, timeout=0)

    def _remove(self) -> None:
        with failing_as("environment_cleanup_failed"):
            self._launched.remove()

    async def _put_by_api(self, entries: list[Entry], folder: str) -> None:
        owner = await self._numeric_user()

        def upload() -> None:
            # The engine needs an existing target, so what is missing of `folder` goes into the archive.
            target, below = folder, entries
            while True:
                with archive.pack(below, owner=owner) as packed:
                    try:
                        api().put_archive(self._id, target, packed)
                        return
                    except NotFound:
                        if target == "/":
                            raise
                target, name = posixpath.split(posixpath.normpath(target))
                below = [each.under(name) for each in below]

        with failing_as("environment_upload_failed"):
            await in_thread(upload)

    def _get_by_api(self, path: str, into: Path) -> list[RefusedOutput]:
        with failing_as("environment_collect_failed"), archive.spool() as packed:
            try:
                chunks, _ = api().get_archive(self._id, posixpath.normpath(path))
                with contextlib.closing(chunks):
                    for chunk in chunks:
                        archive.append(packed, chunk)
            except archive.TooLarge as error:
                return [RefusedOutput(path="", reason=str(error))]
            except APIError as error:
                api().inspect_container(self._id)  # Raises if what is missing is the container.
                if isinstance(error, NotFound) or "not a directory" in str(error):
                    return []
                if "too many links" in str(error):
                    return [RefusedOutput(path="", reason="is behind a loop of links")]
                raise
            return archive.unpack(packed, into)

    async def _numeric_user(self) -> tuple[int, int]:
        ids = (self._owner or "").split(":")
        if len(ids) != 2 or not all(map(str.isdecimal, ids)):
            process = await self._spawn(Command(["sh", "-c", "id -u; id -g"], cwd="/"))
            ids = (await process.stdout.read()).decode(errors="replace").split()
            if len(ids) != 2 or not all(map(str.isdecimal, ids)):
                said = (await process.stderr.read()).decode(errors="replace").strip()
                raise AttemptError("environment_start_failed", f"cannot run `sh` and `id` in the image: {said}")
            self._owner = ":".join(ids)
        return int(ids[0]), int(ids[1])

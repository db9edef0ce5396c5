"""The one environment protocol. Its promises are tests that every environment runs; conveniences are functions."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from ageval.errors import Problem
from ageval.files import Entry
from ageval.records.models import Isolation, RefusedOutput

AGENT_USER = "10001:10001"
IN_FOLDER = 'cd "$0" || exit 126; exec "$@"'
"""For `sh -c IN_FOLDER FOLDER PROGRAM...`: a missing folder or program is then an exit code in every environment."""


@dataclass(frozen=True)
class Build:
    """A Dockerfile and everything that it may copy. Images are cached by the content of both."""

    dockerfile: Path
    context: tuple[Entry, ...]
    label: str
    """Names the build in progress and errors."""


@dataclass(frozen=True)
class Compose:
    """Services that run beside the environment, which they know as `main`."""

    definition: Mapping[str, Any]
    files: tuple[Entry, ...]
    """What their builds and mounts may use. Each attempt gets a copy."""
    folder: str
    """Where among `files` the definition's paths start."""


@dataclass(frozen=True)
class Resources:
    cpus: float | None = None
    memory_mb: int | None = None
    max_processes: int | None = None
    cpu_seconds: int | None = None
    """For each process."""
    gpus: int = 0


@dataclass(frozen=True)
class EnvironmentSpec:
    kind: str
    """The provider's name in the registry."""
    image: str | Build | None = None
    """None is the base image."""
    network: str = "none"
    """`none`, or a Docker network such as `bridge`. Under bubblewrap any other value opens the host's network."""
    user: str | None = AGENT_USER
    """None is the image's own user."""
    workdir: str | None = None
    """The workspace's path in a container, if not the usual one."""
    keep_image_defaults: bool = False
    """Keep the image's entrypoint, working folder and home, and own nothing in it."""
    compose: Compose | None = None
    installs: tuple[str, ...] = ()
    """Shell scripts that are run as root on top of the image, each cached as a layer."""
    variables: Mapping[str, str] = field(default_factory=dict)
    resources: Resources = Resources()
    platform: str | None = None
    python_version: str | None = None
    """Picks the base image."""
    host_workspace: Path | None = None
    """Use this folder as the workspace, under the same path, and keep it afterwards."""
    hidden: tuple[Path, ...] = ()
    """Host folders that a sandbox which shows the host's files must cover up."""
    shown: tuple[Path, ...] = ()
    """Host files that commands can read under their own paths, even inside a hidden folder."""
    run_id: str = ""
    """Labels the container, so that what a killed run left can be found."""


@dataclass(frozen=True)
class Layout:
    """The attempt's folders, as commands in the environment see them. All but `evaluation` exist from the start."""

    root: str
    workspace: str
    solution_root: str | None = None
    """Where the oracle puts `solution/`, if not in `root`."""

    @property
    def artifacts(self) -> str:
        return f"{self.root}/artifacts"

    @property
    def home(self) -> str:
        return f"{self.root}/home"

    @property
    def evaluation(self) -> str:
        return f"{self.root}/evaluation"

    @property
    def solution(self) -> str:
        return posixpath.join(self.solution_root or self.root, "solution")

    def variables(self) -> dict[str, str]:
        return {"AGEVAL_WORKSPACE": self.workspace, "AGEVAL_ARTIFACTS": self.artifacts, "HOME": self.home}


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """Another user than the environment's. Only Docker has users to switch between."""
    needs_eof: bool = True
    """False promises that `close_stdin` is never called, which lets Docker skip an exec."""


class Process(Protocol):
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader
    """Both must be read, or the process blocks. They end soon after it does, even if its children live on."""

    async def write(self, data: bytes) -> None:
        """Send to stdin. What a finished process cannot take is dropped."""

    def close_stdin(self) -> None: ...

    async def wait(self) -> int:
        """The exit code: 128 plus the signal for a killed process, 126 or 127 for a missing program."""

    async def kill(self) -> None:
        """End the process and its children. Safe to call when it has ended."""


class Environment(Protocol):
    """A failing command is a result. What raises is `AttemptError`, or `RunStopped` when the engine is gone."""

    layout: Layout
    isolation: Isolation
    host_workspace: Path | None
    """The workspace itself, where the host can see it."""
    python: str
    """The command that starts Python there; an image need not have it."""

    async def spawn(self, command: Command) -> Process: ...

    async def put(self, entries: Iterable[Entry], folder: str) -> None:
        """Write `entries` below `folder`, which is made if need be. The environment's user owns them."""

    async def get(self, path: str, into: Path) -> list[RefusedOutput]:
        """Copy the file or folder at `path` to the new host path `into`; if it is missing, nothing is made.

        Nothing there is trusted. Links that leave `path`, special files and whatever is past the size limits are left
        out and returned, by their paths below `path`; the path "" means that the copy as a whole is unusable.
        A link among the folders above `path` is followed, but only inside the environment.
        """

    async def stop_processes(self) -> None:
        """End every process, those in the background too. Files stay, and commands can be started again."""

    async def close(self) -> None:
        """End everything and remove what was made. Safe to call twice."""


@runtime_checkable
class Container(Environment, Protocol):
    """What only Docker can do."""

    def as_user(self, user: str | None) -> Self:
        """The same container, with commands run and files owned by `user`. None is the container's own."""

    def service(self, name: str) -> Self:
        """A Compose service's container; `main` is this one. It is closed with this one."""

    async def spare_running_processes(self) -> None:
        """From now on `stop_processes` leaves alone what runs now, such as the image's own services."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a kind of environment can do. Code outside this package asks these questions, and never compares names."""

    sandbox: bool = False
    """Commands cannot change the host's files or read `hidden` ones, and have no network unless the spec opens it."""
    images: bool = False
    """It runs a container image, so none of the host's programs or files are there, its Python included.

    It honours `image`, `user`, `workdir`, `installs`, `platform`, `python_version` and `resources`.
    """
    users: bool = False
    """A command can run as another user. Its environments follow the `Container` protocol."""
    compose: bool = False
    """It starts the services of a Compose file beside the environment."""
    host_folders: bool = True
    """It honours `host_workspace` and `shown`, which an environment on another machine cannot."""


@dataclass(frozen=True)
class Removable:
    kind: str
    name: str
    remove: Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class EnvironmentProvider:
    """A kind of environment."""

    start: Callable[[EnvironmentSpec], Awaitable[Environment]]
    capabilities: Capabilities
    problem: Callable[[], Problem | None] = lambda: None
    """Says why this machine cannot start such an environment, if it cannot."""

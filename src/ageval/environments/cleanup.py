"""Finds and removes what killed runs left behind.

Every folder, process and container that we create is marked with the process that owns it. Nothing is removed unless it
has such a mark and its owner is gone.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ageval.environments.protocol import Removable
from ageval.environments.start import problem_with
from ageval.files import remove_tree
from ageval.records.run import RunHeader

MARK = "AGEVAL_ENVIRONMENT"
"""A variable of every process that runs on the host for an attempt. It holds the name of a scratch folder."""
_PREFIX = "ageval-"
_log = logging.getLogger(__name__)


def orphans(*, in_docker: bool = True, run_id: str | None = None) -> Iterator[Removable]:
    """With `run_id`, other runs' containers are left out."""
    yield from _orphans_on_the_host()
    if in_docker and not problem_with("docker"):
        from ageval.environments.docker.engine import OWNER_LABEL, RUN_LABEL

        label = f"{RUN_LABEL}={run_id}" if run_id else OWNER_LABEL
        yield from _in_docker(label, lambda labels: is_orphan(labels.get(OWNER_LABEL, "")))


def sweep_run(header: RunHeader) -> None:
    """For whoever holds the run's lock, and so knows that all of its containers are orphans."""
    found = list(_orphans_on_the_host())
    if any(task.setup.environment == "docker" for task in header.tasks) and not problem_with("docker"):
        from ageval.environments.docker.engine import RUN_LABEL

        found += _in_docker(f"{RUN_LABEL}={header.id}", lambda _: True)
    for each in found:
        each.remove()


def old_images(seconds: float) -> Iterator[Removable]:
    """Task images that no container uses. The base image stays, since it is slow to make."""
    if problem_with("docker"):
        return
    from docker.errors import APIError

    from ageval.environments.docker.engine import IMAGE_LABEL, api
    from ageval.environments.docker.images import REPOSITORY

    def remove(tag: str) -> None:
        with contextlib.suppress(APIError):  # A container has begun to use it.
            api().remove_image(tag)

    used = {container["ImageID"] for container in api().containers(all=True)}
    for image in api().images(name=REPOSITORY, filters={"label": IMAGE_LABEL}):
        if image["Id"] not in used and image["Created"] <= time.time() - seconds:
            tags = (tag for tag in image["RepoTags"] or () if re.fullmatch(rf"{REPOSITORY}:[0-9a-f]{{32}}", tag))
            yield from (Removable("image", tag, functools.partial(remove, tag)) for tag in tags)


def _orphans_on_the_host() -> Iterator[Removable]:
    for process_id in marked_processes(is_orphaned_scratch):
        yield Removable("process", str(process_id), lambda: kill_marked(is_orphaned_scratch))
    for folder in orphaned_folders():
        yield Removable("folder", str(folder), functools.partial(remove_tree, folder))


def _in_docker(label: str, is_wanted: Callable[[dict[str, Any]], bool]) -> Iterator[Removable]:
    from ageval.environments.docker.engine import failing_as, labelled

    def quietly(remove: Callable[[], None]) -> None:
        with failing_as("environment_cleanup_failed"):
            remove()

    with failing_as("environment_cleanup_failed"):
        found = list(labelled(label))
    for kind, name, labels, remove in found:
        if is_wanted(labels):
            yield Removable(kind, name, functools.partial(quietly, remove))


@functools.cache
def _machine() -> str:
    """Return an id for this host and process namespace, outside which process ids mean nothing."""
    namespace = Path("/proc/self/ns/pid")
    place = f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
    return hashlib.sha256(place.encode()).hexdigest()[:8]


def owner() -> str:
    """Return this process's mark. A provider stores it on whatever could outlive the process."""
    return f"{_machine()}-{os.getpid()}"


def is_orphan(owner: str) -> bool:
    """Say whether the process with this mark is gone. It is False for another machine, or if the id is in use."""
    machine, _, process_id = owner.partition("-")
    if machine != _machine() or not process_id.isdecimal():
        return False
    import psutil

    try:
        return psutil.Process(int(process_id)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def new_scratch_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{owner()}-")).resolve()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = new_scratch_folder()
    try:
        yield folder
    finally:
        remove_tree(folder)


def is_orphaned_scratch(name: str) -> bool:
    return name.startswith(_PREFIX) and is_orphan("-".join(name.split("-")[1:3]))


def orphaned_folders() -> list[Path]:
    return [path for path in _scratch_folders() if is_orphaned_scratch(path.name) and os.access(path, os.W_OK)]


def is_any_run_live() -> bool:
    """Say whether another ageval process is working on this machine."""
    others = (path.name for path in _scratch_folders() if not path.name.startswith(f"{_PREFIX}{owner()}-"))
    return any(not is_orphaned_scratch(name) for name in others)


def _scratch_folders() -> Iterator[Path]:
    return Path(tempfile.gettempdir()).glob(f"{_PREFIX}{_machine()}-*")


def marked_processes(wanted: Callable[[str], bool]) -> list[int]:
    """Return the ids of processes with a wanted mark, even those that left their group and lost their parent."""
    return [process_id for process_id, mark in _marks() if mark and wanted(mark)]


def kill_marked(wanted: Callable[[str], bool]) -> None:
    killed: set[int] = set()
    # A process may fork between being found and being killed.
    while found := set(marked_processes(wanted)) - killed:
        for process_id in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process_id, signal.SIGKILL)
        killed |= found


def _marks() -> Iterator[tuple[int, str | None]]:
    if not Path("/proc/self/environ").exists():
        import psutil

        yield from (
            (process.pid, (process.info["environ"] or {}).get(MARK)) for process in psutil.process_iter(["environ"])
        )
        return
    # This runs at the end of every local attempt, and psutil takes ten times as long.
    for name in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb", buffering=0) as file:  # noqa: PTH123
            mark = (b"\0" + file.read()).partition(f"\0{MARK}=".encode())[2].partition(b"\0")[0]
            yield int(name), mark.decode(errors="replace")

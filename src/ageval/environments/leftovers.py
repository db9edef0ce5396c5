"""Everything that we start or make is marked with its owner, so that it can be found after that process was killed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ageval.files import remove_tree

MARK = "AGEVAL_ENVIRONMENT"
"""A variable of every process that runs on the host for an attempt. It holds the name of a scratch folder."""
_PREFIX = "ageval-"


@functools.cache
def _machine() -> str:
    """Process ids mean something only on one host, and there only in one namespace."""
    namespace = Path("/proc/self/ns/pid")
    place = f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
    return hashlib.sha256(place.encode()).hexdigest()[:8]


def owner() -> str:
    return f"{_machine()}-{os.getpid()}"


def is_orphan(owner: str) -> bool:
    """False when in doubt: for another machine's work, or a process id that is in use."""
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
    """Whether another process of ours is at work on this machine."""
    others = (path.name for path in _scratch_folders() if not path.name.startswith(f"{_PREFIX}{owner()}-"))
    return any(not is_orphaned_scratch(name) for name in others)


def _scratch_folders() -> Iterator[Path]:
    return Path(tempfile.gettempdir()).glob(f"{_PREFIX}{_machine()}-*")


def marked_processes(wanted: Callable[[str], bool]) -> list[int]:
    """Finds a process even after it has left its group and lost its parent."""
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

        yield from ((each.pid, (each.info["environ"] or {}).get(MARK)) for each in psutil.process_iter(["environ"]))
        return
    # This runs at the end of every local attempt, and psutil takes ten times as long.
    for name in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb", buffering=0) as file:  # noqa: PTH123
            mark = (b"\0" + file.read()).partition(f"\0{MARK}=".encode())[2].partition(b"\0")[0]
            yield int(name), mark.decode(errors="replace")

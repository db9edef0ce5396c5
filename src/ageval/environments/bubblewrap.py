"""The host's programs, read-only, in a Linux sandbox with empty home and temporary folders."""

from __future__ import annotations

import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ageval.environments.host_process import HostProcess
from ageval.environments.local import LocalEnvironment
from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import Problem
from ageval.files import cache_folder, state_folder
from ageval.records.attempt import Isolation

_SANDBOX = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--ro-bind", "/", "/")
_SYSTEM = ("--dev", "/dev", "--proc", "/proc")
# A socket can be used even on a read-only mount, and /run holds Docker's, which is as good as root.
_PRIVATE = ("/home", "/root", "/run", "/var/run", "/var/tmp", "/var/lib/docker", "/mnt", "/media")


class BubblewrapEnvironment(LocalEnvironment):
    """Each command is a sandbox of its own, so its background jobs end with it. All of them share the files."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__(spec)
        self.isolation = Isolation(environment="bubblewrap", network="none" if spec.network == "none" else "host")
        (self._root / "tmp").mkdir()
        self._sandbox = [shutil.which("bwrap") or "bwrap", *_SANDBOX, *_SYSTEM, *self._mounts()]

    async def _launch(self, argv: Sequence[str], cwd: str, variables: dict[str, str]) -> HostProcess:
        inside = ["/bin/sh", "-c", 'cd "$0" || exit 126; exec "$@"', cwd, *argv]
        return await HostProcess.start([*self._sandbox, "--", *inside], "/", variables | {"TMPDIR": "/tmp"})

    def _mounts(self) -> Iterator[str]:
        yield from ("--bind", str(self._root / "tmp"), "/tmp")
        # A checkout's history holds a copy of whatever is hidden inside the checkout.
        histories = [parent / ".git" for path in self._spec.hidden for parent in path.parents]
        private = [
            *histories,
            *map(Path, _PRIVATE),
            Path.home(),
            Path(tempfile.gettempdir()),
            cache_folder(),
            state_folder(),
        ]
        covered = {path.resolve() for path in (*private, *self._spec.hidden) if path.is_dir()} - {
            Path("/"),
            Path("/tmp"),
        }
        # Mocked commands and evaluators run on this Python, wherever it is installed.
        shown = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)} - covered
        if self._spec.network != "none":
            yield "--share-net"
            shown.add(Path("/etc/resolv.conf").resolve())
        for path in sorted(covered | shown):
            yield from ("--tmpfs", str(path)) if path in covered else ("--ro-bind-try", str(path), str(path))
        for folder in (self.layout.root, self.layout.workspace):
            yield from ("--bind", folder, folder)


async def start(spec: EnvironmentSpec) -> BubblewrapEnvironment:
    return BubblewrapEnvironment(spec)


@functools.cache
def problem() -> Problem | None:
    if not shutil.which("bwrap"):
        return Problem("bubblewrap is not installed", "install it (`apt-get install bubblewrap`); it needs Linux")
    tried = subprocess.run(["bwrap", *_SANDBOX, *_SYSTEM, "true"], capture_output=True, text=True)
    if tried.returncode:
        return Problem(f"bubblewrap cannot make a sandbox: {tried.stderr.strip()}", "allow user namespaces")
    return None

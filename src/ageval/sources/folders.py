"""What datasets and Harbor tasks have in common: a folder for each task, and a lock over their files."""

from __future__ import annotations

import functools
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ageval.errors import InputError, Location, Problem, Problems
from ageval.files import Entry, sha256_of
from ageval.formats.layout import LOCK
from ageval.progress import reporter
from ageval.request import RunRequest
from ageval.sources import digests
from ageval.sources.digests import Listing
from ageval.sources.lock import changes_since_lock
from ageval.sources.source import TaskDefinition, TaskSource

_SHELL_SCRIPT = re.compile(r"(steps/[^/]+/)?(tests/test|solution/solve|(environment|workdir)/setup)\.sh")
_MAX_CHANGES_LISTED = 20


class TaskFolders(TaskSource):
    """A snapshot: what has been read or hashed once is not looked at again, so one task costs the same among many."""

    version: str
    tasks_root: Path

    def __init__(self, path: Path, origin: str | None = None) -> None:
        super().__init__(path, origin)
        self.sha256 = functools.cache(sha256_of)

    @abstractmethod
    def package_digest(self) -> str: ...

    @abstractmethod
    def check_is_task(self, task_id: str) -> None:
        """Raise `InputError` unless the folder has a task's file."""

    @property
    def common_listing(self) -> Listing:
        """Return the fingerprints of all that lies outside the tasks' folders and can change their scores."""
        return {}

    def pinned_files(self, task_id: str) -> Listing:
        """Return the fingerprints of the task's files that are known without fetching them."""
        return {}

    def digest_of(self, listing: Listing) -> str:
        """Return the digest of the task whose folder has this listing."""
        return digests.task_digest(listing, self._common_digest)

    def digest_of_files(self, entries: Sequence[Entry]) -> str:
        return self.digest_of(digests.listing_of(entries, self.sha256))

    @functools.cached_property
    def _common_digest(self) -> str:
        return digests.digest_of(self.common_listing)

    def check_ids(self, ids: Sequence[str]) -> None:
        problems = Problems()
        for task_id in ids:
            with problems.gathering():
                self.check_is_task(task_id)
        problems.raise_if_any()

    def lock_state(self, tasks: Sequence[TaskDefinition], request: RunRequest) -> dict[str, Any]:
        whole, at = request.locked or not request.tasks, Location(self.root / LOCK)
        changes = changes_since_lock(self, tasks, whole=whole)
        if request.locked and changes is None:
            raise InputError.of("--locked needs a lock file", fix="run `ageval lock`", at=at, code="missing_reference")
        if changes:
            more = [f"and {len(changes) - _MAX_CHANGES_LISTED} more"] if len(changes) > _MAX_CHANGES_LISTED else []
            lines = ["the dataset has changed since it was locked:", *changes[:_MAX_CHANGES_LISTED], *more]
            if request.locked:
                fix = "restore the files, or run `ageval lock`"
                raise InputError.of("\n    ".join(lines), fix=fix, at=at, code="stale_lock")
            reporter().warn("\n    ".join(lines))
        return {
            "lock": "absent" if changes is None else "stale" if changes else "current",
            "package_digest": self.package_digest() if whole else None,
        }


def file_warnings(task: TaskDefinition, found_by_name: Iterable[str]) -> Iterator[Problem]:
    """Warn of files that will not do what they seem meant to. `found_by_name` are the task's optional files."""

    def normalized(name: str) -> str:
        return name.lower().replace(".yml", ".yaml").replace("docker-compose", "compose")

    absent = {normalized(name): name for name in found_by_name if not task.has(name)}
    named = task.case.files if task.case else ()
    for entry in task.entries:
        if (meant := absent.get(normalized(entry.name))) and entry.source not in named:
            at = Location(task.folder / entry.name)
            yield Problem("under this name the file is not used", f"rename it to {meant}", at)
        if entry.kind == "file" and isinstance(entry.source, Path) and _SHELL_SCRIPT.fullmatch(entry.name):
            with entry.source.open("rb") as file:
                if file.readline(1000).endswith(b"\r\n"):
                    fix = "save it with LF; `* -text` in .gitattributes stops git from converting it"
                    yield Problem("a shell cannot run a script with Windows line endings", fix, Location(entry.source))

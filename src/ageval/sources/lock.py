"""`ageval.lock`: every file that counts, by its hash, so that a later run can say what has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import orjson
from pydantic import Field, ValidationError

from ageval.documents import Document, Spec
from ageval.documents.text import MAX_BYTES, decode
from ageval.errors import InputError, Location, Problems
from ageval.files import write_atomically
from ageval.formats.fields import check_format
from ageval.formats.layout import LOCK
from ageval.sources import digests
from ageval.sources.run_config import load_profiles, network_of
from ageval.sources.source import TaskDefinition

if TYPE_CHECKING:
    from ageval.sources.folders import TaskFolders

FORMAT = "ageval.lock/1"


class LockedTask(Spec):
    digest: str
    """Covers all that can change the task's score: its folder, and what all tasks have in common."""
    files: dict[str, str]
    """By path from the task's folder."""


class Lock(Spec):
    """A dataset as it was when it was last checked. Written by `ageval lock`."""

    format: Literal["ageval.lock/1"] = "ageval.lock/1"
    dataset_id: str
    dataset_version: str
    package_digest: str = Field(alias="packageDigest")
    environment: str
    """As profiles.yaml has it."""
    network: str
    """The agent's network, as profiles.yaml has it."""
    files: dict[str, str]
    """All outside the tasks, by path: `file:` or `executable:` and a SHA-256, `link:` and a target, or `folder`."""
    tasks: dict[str, LockedTask]

    def to_bytes(self) -> bytes:
        return orjson.dumps(self.model_dump(), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def make_lock(dataset: TaskFolders, loaded: Sequence[TaskDefinition] = ()) -> Lock:
    """Covers every task; those in `loaded` are only spared a second look."""
    profiles, _ = load_profiles(dataset)
    tasks = _locked_tasks(dataset, dataset.task_ids, loaded)
    return Lock(
        dataset_id=dataset.name,
        dataset_version=dataset.version,
        packageDigest=dataset.package_digest(),
        environment=profiles.environment,
        network=network_of(profiles.environment_options),
        files=_root_files(dataset),
        tasks=tasks,
    )


def read_lock(root: Path, only: Sequence[str] | None = None) -> Lock | None:
    """None if there is no lock file. `only` leaves the other tasks out."""
    path = root / LOCK
    if not path.exists():
        return None
    try:
        data: Any = orjson.loads(decode(path.read_bytes()))
        check_format(Document(path, "{}", data, "invalid_schema"), FORMAT)
        if only is not None:
            data["tasks"] = {name: data["tasks"][name] for name in only if name in data["tasks"]}
        return Lock.model_validate(data)
    except (orjson.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError) as error:
        at = Location(path, getattr(error, "lineno", None))
        cause, fix = "the lock file is damaged, as by a merge conflict", "write it again with `ageval lock`"
        raise InputError.of(cause, fix=fix, at=at, code="invalid_schema") from None


def write_lock(dataset: TaskFolders, lock: Lock) -> bool:
    """False for a fetched dataset, whose lock stays as its author shipped it."""
    if dataset.origin:
        return False
    try:
        is_current = read_lock(dataset.root) == lock
    except InputError as error:
        if error.problems[0].code == "invalid_format":
            raise
        is_current = False
    if not is_current:
        write_atomically(dataset.root / LOCK, lock.to_bytes())
    return True


def changes_since_lock(dataset: TaskFolders, tasks: Sequence[TaskDefinition], *, whole: bool) -> list[str] | None:
    """A line for each difference, or None if there is no lock file. Unless `whole`, other tasks are not looked at."""
    ids = [task.id for task in tasks]
    locked = read_lock(dataset.root, None if whole else ids)
    if locked is None:
        return None
    current = _locked_tasks(dataset, dataset.task_ids if whole else ids, tasks)
    changes = list(_differences(dataset.root, "", locked.files, _root_files(dataset)))
    for name in sorted(locked.tasks.keys() | current.keys()):
        folder = f"{(dataset.tasks_root / name).relative_to(dataset.root).as_posix()}/".removeprefix("./")
        if name in locked.tasks and name in current:
            changes += _differences(dataset.root, folder, locked.tasks[name].files, current[name].files)
        else:
            changes.append(f"{folder}: {'added' if name in current else 'removed'}")
    if not changes and current != locked.tasks:
        changes.append(f"{LOCK}: edited by hand")
    return changes


def _root_files(dataset: TaskFolders) -> digests.Listing:
    documents = digests.job_files(dataset.root)
    named = [digests.named_by_profiles(dataset.root, documents, key) for key in ("overlays", "response_script")]
    entries = dataset.contents.at(*dict.fromkeys([*documents, *named[0], *named[1]]))
    return dict(sorted((digests.listing_of(entries, dataset.sha256) | dataset.common_listing).items()))


def _locked_tasks(dataset: TaskFolders, ids: Sequence[str], loaded: Sequence[TaskDefinition]) -> dict[str, LockedTask]:
    known = {task.id: task.entries for task in loaded}
    tasks = {}
    problems = Problems()
    for task_id in ids:
        with problems.gathering():
            entries = known.get(task_id) or dataset.contents.of_task(dataset.tasks_root / task_id)
            pins = dataset.pinned_files(task_id)
            # The assets of a task that is not being run need not have been fetched.
            files = pins | digests.listing_of(entries, dataset.sha256)
            implied = {str(parent) for name in pins for parent in PurePosixPath(name).parents}
            files = {name: files[name] for name in sorted(files) if not (name in implied and files[name] == "folder")}
            tasks[task_id] = LockedTask(digest=dataset.digest_of(files), files=files)
    problems.raise_if_any()
    return tasks


def _differences(root: Path, prefix: str, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    # A folder is listed only while it is empty, and its first file or its last says enough.
    filled = {str(parent) for name in before.keys() ^ after.keys() for parent in PurePosixPath(name).parents}
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        if old and new and old != new:
            yield f"{prefix}{name}: {_how_changed(root / prefix / name, old, new)}"
        elif old != new and not (name in filled and "folder" in (old, new)):
            yield f"{prefix}{name}: {'added' if new else 'removed'}"


def _how_changed(path: Path, old: str, new: str) -> str:
    (old_kind, _, old_content), (new_kind, _, new_content) = old.partition(":"), new.partition(":")
    if not {old_kind, new_kind} <= {"file", "executable"}:
        return "changed"
    if old_content == new_content:
        return "only the executable bit differs"
    if path.is_file() and path.stat().st_size <= MAX_BYTES:
        unix = path.read_bytes().replace(b"\r\n", b"\n")
        if old_content in (hashlib.sha256(text).hexdigest() for text in (unix, unix.replace(b"\n", b"\r\n"))):
            return "only line endings differ (`* -text` in .gitattributes stops git from converting them)"
    return "changed"

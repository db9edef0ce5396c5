"""A prepared dataset as workers get it: one archive, kept in their caches under the digest of its contents."""

from __future__ import annotations

import functools
import os
import posixpath
from pathlib import Path

from ageval.dataset import digests
from ageval.dataset.archive import is_our_archive, unpack, write_archive
from ageval.dataset.dataset import Dataset
from ageval.dataset.harbor.dataset import HarborDataset
from ageval.dataset.layout import LOCK, MANIFEST, PROFILES, is_local
from ageval.dataset.leaks import leaks, own_keys
from ageval.errors import InputError
from ageval.files import Entry, cache_folder, creating_folder, entry_at, sha256_of, walk
from ageval.runs.task_options import TaskOptions
from ageval.runs.task_suite import TaskSuite

_DATASET = "dataset"
_FILE_FLAGS = ("profiles", "response_script")
_PREPARED = ".ageval/prepared"


class Bundle:
    def __init__(self, suite: TaskSuite) -> None:
        dataset, asked = suite.dataset, TaskOptions.model_validate(suite.options)
        task_ids = dataset.select(asked.tasks)
        if isinstance(dataset, HarborDataset):  # Its folder's name is its id.
            home, files = f"{_DATASET}/{dataset.root.name}", _harbor_files_of(dataset, task_ids)
        else:
            home, files = _DATASET, _files_of(dataset, task_ids)
        self._entries = [entry.under(home) for entry in files]
        given = {}
        for flag in _FILE_FLAGS:
            if path := getattr(asked, flag):
                given[flag] = Path(flag, path.name)
                self._entries.append(Entry(given[flag].as_posix(), "file", dataset.root / path))
        keys = own_keys(dataset.variables)
        if keys and (problems := list(leaks(self._entries, keys, by_shape=False))):
            raise InputError(*problems)
        self.digest = _digest_of(self._entries, dataset.sha256)
        # The lock was checked here, and the prepare script has run: its marker keeps it from running again.
        settled = {"tasks": tuple(task_ids), "locked": False, "allow_prepare": True, "asset_dir": None}
        self.options = asked.model_copy(update={**given, **settled, "dataset": home})
        """With paths that start at the bundle."""

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            write_archive(self._entries, file)


def folder_for(digest: str) -> Path:
    return cache_folder().absolute() / "datasets" / f"sent-{digest.removeprefix('sha256:')}"


def install(archive: Path, digest: str) -> None:
    """Put a received bundle in the cache, whole or not at all."""
    try:
        with creating_folder(folder_for(digest), partial=archive.with_suffix(".unpacked"), exist_ok=True) as partial:
            unpack(archive, partial, "the dataset that was sent")
            if _digest_of(list(walk(partial)), sha256_of) != digest:
                raise InputError.of("the dataset changed while it was being sent", fix="start the run again")
    finally:
        archive.unlink(missing_ok=True)


def options_at(folder: Path, options: TaskOptions) -> TaskOptions:
    given = {flag: folder / path for flag in _FILE_FLAGS if (path := getattr(options, flag))}
    return options.model_copy(update={**given, "dataset": str(folder / str(options.dataset))})


def _digest_of(entries: list[Entry], sha256: digests.Hasher) -> str:
    return digests.digest_of(digests.listing_of([entry for entry in entries if entry.kind != "folder"], sha256))


def _files_of(dataset: Dataset, task_ids: list[str]) -> list[Entry]:
    """All that the tasks are hashed over, and whatever else in the root their code may read."""
    manifest, chosen = dataset.manifest, {None, *task_ids}
    files = _Files(dataset.root)
    for name in (MANIFEST, PROFILES):  # Either may be a link to a file outside the dataset.
        if (dataset.root / name).is_file():
            files.found[name] = Entry(name, "file", dataset.root / name)
    assets = (asset.path for asset in manifest.assets if dataset.task_of(asset) in chosen)
    folders = (f"{manifest.tasks.root}/{task_id}" for task_id in task_ids)
    modules = (entry.name for entry in dataset.root_modules if entry.kind != "folder")
    for name in filter(None, (*assets, *folders, *modules, "shared", manifest.prepare, _PREPARED)):
        files.add_path(name)
    for entry in walk(dataset.root, skip=functools.partial(_stays_behind, dataset)):
        files.add(entry)
    return list(files.found.values())


def _harbor_files_of(dataset: HarborDataset, task_ids: list[str]) -> list[Entry]:
    files = _Files(dataset.root)
    if (dataset.root / PROFILES).is_file():
        files.found[PROFILES] = Entry(PROFILES, "file", dataset.root / PROFILES)
    for name in [each.name for each in dataset.contents.of_task(dataset.root)] if dataset.is_one_task else task_ids:
        files.add_path(name)
    return list(files.found.values())


class _Files:
    """Links stay links, since digests tell them from copies, and bring along what they point to."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.found: dict[str, Entry] = {}

    def add_path(self, name: str) -> None:
        parts = name.split("/")
        above = ("/".join(parts[:length]) for length in range(1, len(parts)))
        name = next((each for each in above if (self._root / each).is_symlink()), name)
        if entry := entry_at(self._root / name, name):
            self.add(entry)
            for below in walk(self._root / name, skip=is_local) if entry.kind == "folder" else ():
                self.add(below.under(name))

    def add(self, entry: Entry) -> None:
        if entry.name in self.found:
            return
        if entry.kind != "link":
            self.found[entry.name] = entry
            return
        target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.name), entry.target))
        real = Path(os.path.realpath(self._root / entry.name))
        leaves = target.partition("/")[0] in ("", ".", "..") or not real.is_relative_to(self._root)
        if not leaves and not any(map(is_local, real.relative_to(self._root).parts)):
            self.found[entry.name] = entry
            self.add_path(target)
            self.add_path(real.relative_to(self._root).as_posix())


def _stays_behind(dataset: Dataset, name: str) -> bool:
    path = dataset.root / name
    if name in (LOCK, "node_modules", dataset.manifest.tasks.root) or name.startswith(".") or is_local(path.name):
        return True
    return (path / "pyvenv.cfg").is_file() or (name.endswith(".tar.gz") and is_our_archive(path))

"""What goes into a dataset's archive."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ageval.documents import read_text
from ageval.errors import InputError, Location, Problems
from ageval.files import Entry, replacing, sha256_of, walk
from ageval.formats.layout import LOCK, is_local
from ageval.sources.archive import is_our_archive, write_archive
from ageval.sources.folders import TaskFolders
from ageval.sources.keys import leaks, own_keys
from ageval.sources.lock import Lock
from ageval.sources.native import Dataset
from ageval.sources.run_config import load_profiles
from ageval.sources.validate import validate_dataset


@dataclass(frozen=True)
class Packed:
    path: Path
    sha256: str
    files: list[str]
    lock: Lock


def pack_dataset(dataset: TaskFolders, output: Path | None = None) -> Packed:
    """Check the whole dataset, and write it with a fresh lock. `output` is the archive, or a folder for it."""
    if not isinstance(dataset, Dataset):
        raise InputError.of("Harbor tasks cannot be packed", fix="share them by a git URL", at=Location(dataset.root))
    lock = validate_dataset(dataset).lock
    output = (output or Path()).absolute()
    if output.is_dir():
        output /= re.sub(r"[^\w.+-]", "-", f"{lock.dataset_id}-{lock.dataset_version}") + ".tar.gz"
    _check_place(dataset, output)
    entries = list(walk(dataset.root, skip=_leaves_out(dataset, lock)))
    problems = Problems()
    for entry in entries:
        if entry.kind == "link":
            with problems.gathering():
                dataset.contents.check_link(dataset.root / entry.name, entry.target)
    profiles = load_profiles(dataset)[0].agent_profiles.values()
    named = [profile.api_key[2:-1] for profile in profiles if profile.api_key]
    problems.add(*leaks(entries, own_keys(dataset.variables, named), by_shape=False))
    problems.raise_if_any()

    entries.append(Entry(LOCK, "file", lock.to_bytes()))
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        write_archive(entries, file)
    return Packed(output, sha256_of(output), sorted(entry.name for entry in entries if entry.kind != "folder"), lock)


def _check_place(dataset: Dataset, output: Path) -> None:
    real = output.resolve()
    if any(real.is_relative_to(folder) for folder in (dataset.tasks_root, dataset.root / "shared")):
        cause = "an archive here would become part of the tasks"
        raise InputError.of(cause, fix="choose another place with --output", at=Location(output))
    if output.exists() and output.stat().st_size and not is_our_archive(output):
        cause = "this file was not written by `ageval pack`, and is not overwritten"
        raise InputError.of(cause, fix="remove it, or choose another --output", at=Location(output))


def _leaves_out(dataset: Dataset, lock: Lock) -> Callable[[str], bool]:
    import pathspec

    ignore_file = dataset.root / ".gitignore"
    ignored = pathspec.GitIgnoreSpec.from_lines(read_text(ignore_file).split("\n") if ignore_file.is_file() else [])
    tasks_root = dataset.manifest.tasks.root
    locked = {*lock.files, *(f"{tasks_root}/{name}/{file}" for name, task in lock.tasks.items() for file in task.files)}
    locked |= {str(parent) for name in locked for parent in PurePosixPath(name).parents}
    never = {LOCK, *(asset.path for asset in dataset.manifest.assets)}

    def leaves_out(name: str) -> bool:
        path = dataset.root / name
        if name in never:
            return True
        # What a prepare script generates is locked, but is made again from the assets wherever the archive is used.
        can_be_ignored = (dataset.manifest.prepare or name not in locked) and name != dataset.manifest.prepare
        if can_be_ignored and ignored.match_file(f"{name}/" if path.is_dir() else name):
            return True
        if name in locked:
            return False
        is_draft = name.startswith(f"{tasks_root}/.")
        return is_draft or is_local(path.name) or is_our_archive(path)

    return leaves_out

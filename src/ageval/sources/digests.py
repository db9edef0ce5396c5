"""Hashes lists of files, for the digest of a task and for that of the published package."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ageval.documents import Document
from ageval.errors import InputError
from ageval.files import Entry, entry_at, fingerprint, is_junk, walk
from ageval.formats.layout import MANIFEST, PROFILES

Hasher = Callable[[Path], str]
Listing = dict[str, str]
"""Each entry's fingerprint, by its name."""
_NO_JOB_FOLDERS = ("tasks", "shared", "overlays", "evaluation", "environment")


def listing_of(entries: Sequence[Entry], sha256: Hasher) -> Listing:
    """Return the entries' fingerprints. A folder is left out when the names below it imply it."""
    parents = {entry.name.rpartition("/")[0] for entry in entries}
    return {entry.name: fingerprint(entry, sha256) for entry in entries if entry.name not in parents or entry.target}


def digest_of(listing: Mapping[str, str]) -> str:
    lines = "".join(f"{name}\0{listing[name]}\0" for name in sorted(listing))
    return f"sha256:{hashlib.sha256(os.fsencode(lines)).hexdigest()}"


def job_files(root: Path) -> list[str]:
    """Return the package's documents outside tasks/ and shared/, in the order in which they are hashed."""
    children = sorted(child.name for child in root.iterdir() if not is_junk(child.name))
    names = [MANIFEST, PROFILES, "env.example", "README.md"]
    names += [name for name in children if name.startswith("profiles") and name.endswith(".yaml")]
    for folder in children:
        if not folder.startswith(".") and folder not in _NO_JOB_FOLDERS:
            inner = sorted(path.name for path in (root / folder).glob("*.yaml"))
            names += [f"{folder}/{name}" for name in inner if not name.startswith(".")]
    return [name for name in dict.fromkeys(names) if (root / name).is_file()]


def named_by_profiles(root: Path, documents: Iterable[str], key: str) -> list[str]:
    """Return the paths within the root that the profiles in any of `documents` give under `key`."""
    found: set[str] = set()
    for name in documents:
        # Most of these files are not profiles at all, and those that are get checked when they are used.
        with contextlib.suppress(InputError, AttributeError, TypeError):
            if name.endswith(".yaml") and name != MANIFEST:
                for profile in Document.read(root / name).data.get("agent_profiles").values():
                    paths = profile.get(key) or []
                    found.update(map(os.path.normpath, [paths] if isinstance(paths, str) else paths))
    return sorted(path for path in found if not path.startswith(("/", "..")) and path != "." and "\0" not in path)


def package_digest(root: Path, task_folders: Iterable[str], sha256: Hasher) -> str:
    """Return the digest that `ageval-cli` gives a published dataset. It ignores modes, links and most dot-files."""
    names = job_files(root)
    overlays = [path for path in named_by_profiles(root, names, "overlays") if path.split("/")[0] == "overlays"]
    names += _published(root, "shared")
    names += sorted({name for path in overlays for name in _published(root, path)}.difference(names))
    names += (name for folder in task_folders for name in _published(root, folder))
    digest = hashlib.sha256()
    for name in names:
        digest.update(os.fsencode(f"{sha256(root / name)}  {name}\n"))
    return f"sha256:{digest.hexdigest()}"


def _published(root: Path, top: str) -> Iterator[str]:
    path = root / top
    for entry in walk(path, top) if path.is_dir() else filter(None, [entry_at(path, top)]):
        own_name = entry.name.rpartition("/")[2]
        is_file = entry.kind == "file" or (entry.kind == "link" and (root / entry.name).is_file())
        if is_file and (not own_name.startswith(".") or own_name == ".gitignore"):
            yield entry.name

"""Reads a git repository that came out of a task's environment.

A repository's settings, hooks and alternates can make git run programs or read elsewhere. So git is never pointed at
it: it gets a bare repository of ours, into which only objects, refs and the index are copied.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ageval.environments.cleanup import scratch_folder

_COPIED = re.compile(
    r"HEAD|packed-refs|shallow|index|sharedindex\.\w+|(refs|reftable)/.+"
    r"|objects/([0-9a-f]{2}/[0-9a-f]+|pack/[\w-]+\.(pack|idx))"
)
_SECONDS = 300
_MAX_OBJECT_BYTES = 4 << 20
_BATCH_BYTES = 32 << 20
_MAX_HISTORY_BYTES = 128 << 20
"""A longer history is searched only for versions of the files that the answers are about."""


class Unreadable(Exception):
    pass


class Stored(NamedTuple):
    id: str
    path: str
    """Empty for a commit's or a tag's message, and for a file that no commit has."""
    content: bytes


class _Object(NamedTuple):
    id: str
    kind: str
    size: int


def repositories_in(names: Collection[str]) -> list[str]:
    """Return the folders that hold a repository, whatever they are called."""
    with_objects = {name.rpartition("/objects/")[0] for name in names if "/objects/" in name}
    return sorted(folder for folder in with_objects if f"{folder}/HEAD" in names)


@contextlib.contextmanager
def opened(folder: str, files: Mapping[str, Path]) -> Iterator[Repository]:
    """Open a safe copy of the repository in `folder`. `files` maps each file's name to a local copy of it."""
    own = {name.removeprefix(f"{folder}/"): copy for name, copy in files.items() if name.startswith(f"{folder}/")}
    with scratch_folder() as bare:
        (bare / "refs").mkdir()
        for name, copy in own.items():
            if _COPIED.fullmatch(name) and ".." not in name.split("/"):
                (bare / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, bare / name)
        theirs = own["config"].read_bytes().lower() if "config" in own else b""
        formats = re.findall(rb"^\s*(objectformat\s*=\s*sha256|refstorage\s*=\s*reftable)", theirs, re.MULTILINE)
        ours = [b"[core]", b"bare = true", b"repositoryformatversion = 1", b"[extensions]", *formats, b""]
        (bare / "config").write_bytes(b"\n".join(ours))
        yield Repository(bare)


class Repository:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        rows = map(str.split, self._lines("cat-file", "--batch-all-objects", "--batch-check"))
        self._objects = [_Object(row[0], row[1], int(row[2])) for row in rows if len(row) == 3]
        # The index counts as the start: what is staged is in the workspace too.
        self._started = self._reached("--indexed-objects", "HEAD")
        self._beyond = [item for item in self._objects if item.id not in self._started]

    def beyond_the_start(self) -> list[str]:
        """Describe the refs that lead away from HEAD, and the objects that no ref leads to."""
        commits = {item.id for item in self._beyond if item.kind == "commit"}
        refs = map(str.split, self._lines("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)"))
        descriptions = [name for name, *targets in refs if not commits.isdisjoint(targets)]
        if lost := len(commits - self._reached("--all").keys()):
            descriptions.append(f"{lost} {'commit' if lost == 1 else 'commits'} in a reflog or unreachable")
        if not descriptions and (loose := sum(item.kind == "blob" for item in self._beyond)):
            descriptions.append(f"{loose} loose {'file' if loose == 1 else 'files'}")
        return descriptions

    def contents(self, preferred: Collection[str], checked_out: Collection[str]) -> Iterator[Stored]:
        """Yield the stored files and messages, except those whose SHA-256 is in `checked_out`.

        In a long history, only the files whose names are in `preferred` are read.
        """
        tips = [item.id for item in self._beyond if item.kind == "commit"]
        paths = self._reached("--stdin", stdin="\n".join([*tips, ""])) | self._started
        readable = [item for item in self._objects if item.kind != "tree" and item.size <= _MAX_OBJECT_BYTES]
        if sum(item.size for item in readable) > _MAX_HISTORY_BYTES:
            readable = [item for item in readable if paths.get(item.id, "").rpartition("/")[2] in preferred]
        while readable:
            batch, size = [], 0
            while readable and size < _BATCH_BYTES:
                batch.append(readable.pop())
                size += batch[-1].size
            output, end = self._git("cat-file", "--batch", stdin="".join(f"{item.id}\n" for item in batch)), -1
            for item in batch:
                start = output.find(b"\n", end + 1) + 1
                content = output[start : (end := start + item.size)]
                if hashlib.sha256(content).hexdigest() not in checked_out:
                    yield Stored(item.id, paths.get(item.id, ""), content)

    def _reached(self, *tips: str, stdin: str = "") -> dict[str, str]:
        """Return the path of each object that the tips lead to. HEAD and objects may be missing, as in a new clone."""
        rows = self._lines("rev-list", "--objects", "--ignore-missing", "--missing=allow-any", *tips, stdin=stdin)
        return dict(row.partition(" ")[::2] for row in rows)

    def _lines(self, *arguments: str, stdin: str = "") -> list[str]:
        return self._git(*arguments, stdin=stdin).decode(errors="replace").splitlines()

    def _git(self, *arguments: str, stdin: str) -> bytes:
        variables = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        try:
            ran = subprocess.run(
                ["git", *arguments], input=stdin.encode(), env=variables, capture_output=True, timeout=_SECONDS
            )
        except FileNotFoundError:
            raise Unreadable("git is not installed") from None
        except subprocess.TimeoutExpired:
            raise Unreadable(f"git took more than {_SECONDS} s") from None
        if ran.returncode:
            raise Unreadable(ran.stderr.decode(errors="replace").strip()[-300:])
        return ran.stdout

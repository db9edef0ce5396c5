"""Files go in and out of every environment as tar streams. This is the one place that unpacks what an agent made."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ageval.files import Entry, remove_tree
from ageval.records.models import RefusedOutput

MAX_ENTRIES = 100_000
MAX_DEPTH = 100
MAX_PATH_BYTES = 1024
_DEFAULT_MAX_MB = 1024


class TooLarge(Exception):
    def __init__(self) -> None:
        super().__init__(f"holds more than {max_bytes() >> 20:,} MiB or {MAX_ENTRIES:,} files")


class _Refused(Exception):
    pass


def max_bytes() -> int:
    asked = os.environ.get("AGEVAL_MAX_OUTPUT_MB", "")
    return (int(asked) if asked.isdecimal() else _DEFAULT_MAX_MB) << 20


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(max_size=1 << 20)


def append(archive: IO[bytes], data: bytes) -> None:
    if archive.tell() + len(data) > max_bytes():
        raise TooLarge
    archive.write(data)


def pack(entries: Iterable[Entry], *, owner: tuple[int, int] = (0, 0)) -> IO[bytes]:
    """A tar file of `entries`, at its start. Folders that the names imply are written too, to get their owner."""
    archive = spool()
    folders: set[str] = set()
    now = int(time.time())
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:

        def add(name: str, kind: bytes, mode: int, content: IO[bytes] | None = None, target: str = "") -> None:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.linkname, member.mtime = kind, mode, target, now
            member.uid, member.gid = owner
            if content:
                member.size = content.seek(0, os.SEEK_END)
                content.seek(0)
            tar.addfile(member, content)

        for entry in entries:
            parts = entry.name.split("/")
            for parent in ("/".join(parts[:length]) for length in range(1, len(parts))):
                if parent not in folders:
                    folders.add(parent)
                    add(parent, tarfile.DIRTYPE, 0o755)
            if entry.kind == "folder":
                folders.add(entry.name)
                add(entry.name, tarfile.DIRTYPE, entry.mode or 0o755)
            elif entry.kind == "link":
                add(entry.name, tarfile.SYMTYPE, 0o777, target=entry.target)
            else:
                with io.BytesIO(entry.source) if isinstance(entry.source, bytes) else entry.source.open("rb") as file:
                    add(entry.name, tarfile.REGTYPE, entry.mode or (0o755 if entry.executable else 0o644), file)
    archive.seek(0)
    return archive


def stays_inside(name: str, target: str) -> bool:
    """Whether the link `name` surely resolves inside its tree, provided that all the tree's links pass this test."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    # A `..` after a name could climb out of wherever another link led.
    return bool(name and target) and target[0] != "/" and ".." not in parts[ups:] and ups <= name.count("/")


def unpack(archive: IO[bytes], into: Path) -> list[RefusedOutput]:
    """Write the archive's one top entry, whatever its name, as `into`. See `Environment.get`."""
    into.parent.mkdir(parents=True, exist_ok=True)
    into = into.parent.resolve() / into.name
    archive.seek(0)
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            return _unpack_members(tar, into)
    except (TooLarge, tarfile.TarError, RecursionError, ValueError) as error:
        if into.is_file():
            into.unlink()
        remove_tree(into)
        return [RefusedOutput(path="", reason=str(error) if isinstance(error, TooLarge) else "could not be read")]


def _unpack_members(tar: tarfile.TarFile, into: Path) -> list[RefusedOutput]:
    members = []
    for member in tar:
        members.append(member)
        if len(members) > MAX_ENTRIES:
            raise TooLarge
    sizes = {member.name: member.size for member in members}
    if sum(sizes.get(each.linkname, 0) if each.islnk() else each.size for each in members) > max_bytes():
        raise TooLarge
    refused = []
    # Links come last, so that nothing is ever written through one.
    for member in sorted(members, key=tarfile.TarInfo.issym):
        try:
            _write(tar, member, into)
        except _Refused as refusal:
            refused.append(RefusedOutput(path=_below_top(member.name), reason=str(refusal)))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            refused.append(RefusedOutput(path=_below_top(member.name), reason=f"cannot be written ({error.strerror})"))
    return refused


def _below_top(name: str) -> str:
    return name.removeprefix("./").partition("/")[2]


def _checked_path(name: str, into: Path) -> Path:
    relative = _below_top(name)
    if name.startswith("/") or relative.startswith("/") or ".." in name.split("/"):
        raise _Refused("has a path that leaves the output")
    if relative and any(part in ("", ".") for part in relative.split("/")):
        raise _Refused("has a path that is not in its plain form")
    if relative.count("/") >= MAX_DEPTH or len(os.fsencode(relative)) > MAX_PATH_BYTES:
        raise _Refused(f"lies more than {MAX_DEPTH} folders or {MAX_PATH_BYTES} bytes of path deep")
    return into / relative


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, into: Path) -> None:
    path = _checked_path(member.name, into)
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
    elif member.issym():
        if not stays_inside(_below_top(member.name), member.linkname) or path.parent.resolve() != path.parent:
            raise _Refused(f"is a link to {member.linkname}, outside the output")
        path.symlink_to(member.linkname)
    elif member.isfile() or member.islnk():
        content = _checked_path(member.linkname, into).open("rb") if member.islnk() else tar.extractfile(member)
        assert content is not None
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(0o755 if member.mode & 0o100 else 0o644)
    else:
        raise _Refused("is a pipe" if member.isfifo() else "is a device or another special file")

"""A dataset as one `.tar.gz` file."""

from __future__ import annotations

import gzip
import io
import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO

from ageval.errors import InputError, Location
from ageval.files import Entry

MOST_MEMBERS = 1_000_000
MOST_BYTES = 20 << 30
_STORED_NAME = "ageval-dataset.tar"
_GZIP_HEADER_BYTES = 10


def write_archive(entries: Iterable[Entry], into: IO[bytes]) -> None:
    """The same entries give the same bytes: no times, owners or modes but the executable bit are kept."""
    with (
        gzip.GzipFile(_STORED_NAME, "wb", compresslevel=6, fileobj=into, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive,
    ):
        for entry in sorted(entries, key=lambda entry: entry.name.split("/")):
            member = tarfile.TarInfo(entry.name)
            member.mode = 0o755 if entry.executable or entry.kind != "file" else 0o644
            if entry.kind != "file":
                member.type = tarfile.DIRTYPE if entry.kind == "folder" else tarfile.SYMTYPE
                member.linkname = entry.target
                archive.addfile(member)
                continue
            with io.BytesIO(entry.source) if isinstance(entry.source, bytes) else entry.source.open("rb") as content:
                member.size = content.seek(0, os.SEEK_END)
                content.seek(0)
                archive.addfile(member, content)


def is_our_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(_GZIP_HEADER_BYTES)
        return file.read(len(_STORED_NAME)) == _STORED_NAME.encode()


def unpack(archive: Path, into: Path, shown_as: str) -> None:
    """Fill the empty folder `into`. Nothing in the archive is trusted."""
    into = into.resolve()
    try:
        with tarfile.open(archive, "r:*", encoding="utf-8") as members:
            _extract(members, into)
            # A compressed stream's checksum is tested only at its very end.
            while members.fileobj.read(1 << 20):
                pass
    except _Refusal as refusal:
        fix = "ask its author for an archive made by `ageval pack`"
        raise InputError.of(f"{shown_as} {refusal.cause}", fix=fix, code=refusal.code) from None
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        fix = "fetch it again; a dataset is a folder, or an archive made by `ageval pack`"
        at = Location(archive) if str(archive) == shown_as else None
        cause = f"{'this' if at else shown_as} is not a whole .tar.gz archive"
        raise InputError.of(cause, fix=fix, at=at, code="invalid_package") from None


class _Refusal(Exception):
    def __init__(self, cause: str, code: str = "path_outside_package") -> None:
        self.cause = cause
        self.code = code


def _extract(members: tarfile.TarFile, into: Path) -> None:
    links: dict[Path, str] = {}
    size = 0
    for count, member in enumerate(members, 1):
        size += member.size
        if count > MOST_MEMBERS or size > MOST_BYTES:
            raise _Refusal(f"holds more than {MOST_MEMBERS:,} files or {MOST_BYTES >> 30} GiB", "invalid_package")
        name = _inside(member.name)
        try:
            _write(members, member, into / name, into, links)
        except (FileExistsError, NotADirectoryError, FileNotFoundError, IsADirectoryError):
            raise _Refusal(f"holds {member.name!r} twice, or in a place that is taken", "invalid_package") from None
    # Links are made last, so that nothing is ever written through one.
    for path, target in links.items():
        if os.path.lexists(path):
            raise _Refusal(f"holds files below the link {str(path.relative_to(into))!r}")
        path.symlink_to(target)
    for path in links:
        if not Path(os.path.realpath(path)).is_relative_to(into):
            raise _Refusal(f"holds the link {str(path.relative_to(into))!r}, which leads out of it")


def _write(members: tarfile.TarFile, member: tarfile.TarInfo, path: Path, into: Path, links: dict[Path, str]) -> None:
    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if member.issym():
        _inside(posixpath.normpath(posixpath.join(posixpath.dirname(member.name), member.linkname)), member.name)
        links[path] = member.linkname
    elif member.isfile() or member.islnk():
        source = members.extractfile(member) if member.isfile() else (into / _inside(member.linkname)).open("rb")
        assert source is not None
        with source, path.open("xb") as file:
            shutil.copyfileobj(source, file)
        path.chmod(0o755 if member.mode & 0o100 else 0o644)
    elif not member.isdir():
        raise _Refusal(f"holds {member.name!r}, which is a device or a pipe", "invalid_package")


def _inside(path: str, link: str | None = None) -> PurePosixPath:
    plain = PurePosixPath(path)
    if plain.is_absolute() or ".." in plain.parts or "\0" in path:
        raise _Refusal(f"holds the {'link' if link else 'path'} {link or path!r}, which leads out of it")
    return plain

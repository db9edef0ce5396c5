"""Writes and unpacks a dataset as one `.tar.gz` file."""

import gzip
import io
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ageval.errors import InputError, Location
from ageval.files import Entry
from ageval.untar import BelowLink, LinkLeaves, LinkRule, OverLimit, PathLeaves, Rejected, SpecialFile, extract_tar

MAX_MEMBERS = 1_000_000
MAX_BYTES = 20 << 30
_STORED_NAME = "ageval-dataset.tar"
_GZIP_HEADER_BYTES = 10
_ASK_FOR_A_PACKED_ONE = "ask its author for an archive made by `ageval pack`"


def write_archive(entries: Iterable[Entry], into: IO[bytes]) -> None:
    """Write a reproducible archive: it has no times, no owners, and no modes except the executable bit."""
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

    def refuse(member: tarfile.TarInfo, error: Rejected | OSError) -> None:
        what, code = _describe(member, error)
        raise InputError.of(f"{shown_as} holds {what}", fix=_ASK_FOR_A_PACKED_ONE, code=code) from None

    try:
        with tarfile.open(archive, "r:*", encoding="utf-8") as members:
            extract_tar(
                members,
                into,
                links=LinkRule.BY_RESOLVING,
                on_error=refuse,
                max_members=MAX_MEMBERS,
                max_bytes=MAX_BYTES,
            )
            # A compressed stream's checksum is tested only at its very end.
            while members.fileobj.read(1 << 20):
                pass
    except OverLimit:
        cause = f"{shown_as} holds more than {MAX_MEMBERS:,} files or {MAX_BYTES >> 30} GiB"
        raise InputError.of(cause, fix=_ASK_FOR_A_PACKED_ONE, code="invalid_package") from None
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        fix = "fetch it again; a dataset is a folder, or an archive made by `ageval pack`"
        at = Location(archive) if str(archive) == shown_as else None
        cause = f"{'this' if at else shown_as} is not a whole .tar.gz archive"
        raise InputError.of(cause, fix=fix, at=at, code="invalid_package") from None


def _describe(member: tarfile.TarInfo, error: Rejected | OSError) -> tuple[str, str]:
    """Return what is wrong with a member, and the error code. Raise an error that is not the archive's fault."""
    match error:
        case PathLeaves():
            return f"the path {error.args[0]!r}, which leads out of it", "path_outside_package"
        case LinkLeaves():
            return f"the link {member.name!r}, which leads out of it", "path_outside_package"
        case BelowLink():
            return f"files below the link {error.args[0]!r}", "path_outside_package"
        case FileExistsError() if member.issym():
            return f"files below the link {posixpath.normpath(member.name)!r}", "path_outside_package"
        case SpecialFile():
            return f"{member.name!r}, which is a device or a pipe", "invalid_package"
        case FileExistsError() | NotADirectoryError() | FileNotFoundError() | IsADirectoryError():
            return f"{member.name!r} twice, or in a place that is taken", "invalid_package"
    raise error

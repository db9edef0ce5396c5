"""Moves files in and out of environments as tar streams.

`send_files` and `receive_files` run `tar` inside the environment, where no link can lead to the host's files.
Everything that an agent made reaches the host through `unpack`.
"""

import asyncio
import io
import os
import posixpath
import tarfile
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import IO

from ageval.environments.commands import CHUNK, Capture
from ageval.environments.protocol import Command, Process
from ageval.files import Entry, remove_tree
from ageval.records.models import RefusedOutput
from ageval.untar import BelowLink, LinkLeaves, LinkRule, OverLimit, PathLeaves, Rejected, SpecialFile, extract_tar

Spawn = Callable[[Command], Awaitable[Process]]
_MISSING = 44
_STALL_SECONDS = 60
# `head` ends the input without an EOF, and `cat` consumes what is left of it if `tar` fails.
_UNPACK = 'head -c "$2" | { mkdir -p "$1" && cd "$1" && tar -xpof -; code=$?; cat >/dev/null; exit $code; }'
_PACK = f'[ -e "$1/$2" ] || [ -h "$1/$2" ] || exit {_MISSING}; cd "$1" && COPYFILE_DISABLE=1 exec tar -cf - "./$2"'
MAX_ENTRIES = 100_000
MAX_DEPTH = 100
MAX_PATH_BYTES = 1024
_DEFAULT_MAX_MB = 1024


class TransferFailed(Exception):
    pass


async def send_files(spawn: Spawn, entries: Iterable[Entry], folder: str) -> None:
    """Implement `Environment.put` for an environment that has `tar`. Raises `TransferFailed`."""
    with await asyncio.to_thread(pack, entries) as packed:
        size = packed.seek(0, os.SEEK_END)
        packed.seek(0)
        process = await spawn(Command(["sh", "-c", _UNPACK, "sh", folder, str(size)], cwd="/", needs_eof=False))
        output = Capture(2000)
        reading = asyncio.gather(output.drain(process.stdout), output.drain(process.stderr))
        try:
            while data := packed.read(1 << 20):
                await process.write(data)
            if await process.wait() != 0:
                await reading
                raise TransferFailed(output.text.strip())
        finally:
            await process.kill()
            await reading


async def receive_files(spawn: Spawn, path: str, into: Path, *, tolerated: tuple[int, ...] = ()) -> list[RefusedOutput]:
    """Implement `Environment.get` for an environment that has `tar`. Raises `TransferFailed`.

    The archive is still used if `tar` exits with one of the `tolerated` codes.
    """
    parent, name = posixpath.split(posixpath.normpath(path))
    process = await spawn(Command(["sh", "-c", _PACK, "sh", parent, name], cwd="/", needs_eof=False))
    output = Capture(2000)
    reading = asyncio.ensure_future(output.drain(process.stderr))
    with spool() as packed:
        try:
            while data := await asyncio.wait_for(process.stdout.read(CHUNK << 4), _STALL_SECONDS):
                append(packed, data)
            code = await process.wait()
        except TooLarge as error:
            return [RefusedOutput(path="", reason=str(error))]
        except TimeoutError:
            raise TransferFailed("tar stalled") from None
        finally:
            await process.kill()
            await reading
        if code == _MISSING:
            return []
        if code != 0 and code not in tolerated:
            raise TransferFailed(output.text.strip())
        return await asyncio.to_thread(unpack, packed, into)


class TooLarge(Exception):
    def __init__(self) -> None:
        super().__init__(f"holds more than {max_bytes() >> 20:,} MiB or {MAX_ENTRIES:,} files")


def max_bytes() -> int:
    asked = os.environ.get("AGEVAL_MAX_OUTPUT_MB", "")
    return (int(asked) if asked.isdecimal() else _DEFAULT_MAX_MB) << 20


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(max_size=1 << 20)


def append(packed: IO[bytes], data: bytes) -> None:
    if packed.tell() + len(data) > max_bytes():
        raise TooLarge
    packed.write(data)


def pack(entries: Iterable[Entry], *, owner: tuple[int, int] = (0, 0)) -> IO[bytes]:
    """Return a tar file of `entries`, ready to be read. It includes implied folders, so that `owner` owns them."""
    packed = spool()
    folders: set[str] = set()
    now = int(time.time())
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:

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
    packed.seek(0)
    return packed


def unpack(packed: IO[bytes], into: Path) -> list[RefusedOutput]:
    """Write the archive's one top entry, whatever its name, as `into`. Return what was refused, as `get` does."""
    into.parent.mkdir(parents=True, exist_ok=True)
    into = into.parent.resolve() / into.name
    refused: list[RefusedOutput] = []

    def refuse(member: tarfile.TarInfo, error: Rejected | OSError) -> None:
        refused.append(RefusedOutput(path=_below_top(member.name), reason=_reason(member, error)))

    packed.seek(0)
    try:
        with tarfile.open(fileobj=packed, mode="r:") as tar:
            extract_tar(
                tar,
                into,
                links=LinkRule.BY_TEXT,
                on_error=refuse,
                rename=_checked_name,
                max_members=MAX_ENTRIES,
                max_bytes=max_bytes(),
            )
    except (OverLimit, tarfile.TarError, RecursionError, ValueError) as error:
        if into.is_file():
            into.unlink()
        remove_tree(into)
        return [RefusedOutput(path="", reason=str(TooLarge()) if isinstance(error, OverLimit) else "could not be read")]
    return refused


def _below_top(name: str) -> str:
    return name.removeprefix("./").partition("/")[2]


def _checked_name(name: str) -> str:
    relative = _below_top(name)
    if name.startswith("/") or relative.startswith("/") or ".." in name.split("/"):
        raise PathLeaves(name)
    if relative and any(part in ("", ".") for part in relative.split("/")):
        raise Rejected("has a path that is not in its plain form")
    if relative.count("/") >= MAX_DEPTH or len(os.fsencode(relative)) > MAX_PATH_BYTES:
        raise Rejected(f"lies more than {MAX_DEPTH} folders or {MAX_PATH_BYTES} bytes of path deep")
    return relative


def _reason(member: tarfile.TarInfo, error: Rejected | OSError) -> str:
    match error:
        case PathLeaves():
            return "has a path that leaves the output"
        case LinkLeaves() | BelowLink():
            return f"is a link to {member.linkname}, outside the output"
        case SpecialFile():
            return "is a pipe" if member.isfifo() else "is a device or another special file"
        case OSError():
            return f"cannot be written ({error.strerror})"
    return str(error)

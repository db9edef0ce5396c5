"""`put` and `get` by running `tar` inside the environment, where no link can lead to the host's files."""

from __future__ import annotations

import asyncio
import os
import posixpath
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from ageval.environments import archive
from ageval.environments.output import CHUNK, Capture
from ageval.environments.protocol import Command, Process
from ageval.files import Entry
from ageval.records.models import RefusedOutput

Spawn = Callable[[Command], Awaitable[Process]]
_MISSING = 44
_STALL_SECONDS = 60
# `head` stands in for the end of input, and `cat` leaves nothing unread when `tar` gives up.
_UNPACK = 'head -c "$2" | { mkdir -p "$1" && cd "$1" && tar -xpof -; code=$?; cat >/dev/null; exit $code; }'
_PACK = f'[ -e "$1/$2" ] || [ -h "$1/$2" ] || exit {_MISSING}; cd "$1" && COPYFILE_DISABLE=1 exec tar -cf - "./$2"'


class TransferFailed(Exception):
    pass


async def send(spawn: Spawn, entries: Iterable[Entry], folder: str) -> None:
    with await asyncio.to_thread(archive.pack, entries) as packed:
        size = packed.seek(0, os.SEEK_END)
        packed.seek(0)
        process = await spawn(Command(["sh", "-c", _UNPACK, "sh", folder, str(size)], cwd="/", needs_eof=False))
        said = Capture(2000)
        reading = asyncio.gather(said.drain(process.stdout), said.drain(process.stderr))
        try:
            while data := packed.read(1 << 20):
                await process.write(data)
            if await process.wait() != 0:
                await reading
                raise TransferFailed(said.text.strip())
        finally:
            await process.kill()
            await reading


async def receive(spawn: Spawn, path: str, into: Path, *, tolerated: tuple[int, ...] = ()) -> list[RefusedOutput]:
    """`tolerated` are the exit codes of `tar` with which its archive is still used."""
    parent, name = posixpath.split(posixpath.normpath(path))
    process = await spawn(Command(["sh", "-c", _PACK, "sh", parent, name], cwd="/", needs_eof=False))
    said = Capture(2000)
    reading = asyncio.ensure_future(said.drain(process.stderr))
    with archive.spool() as packed:
        try:
            while data := await asyncio.wait_for(process.stdout.read(CHUNK << 4), _STALL_SECONDS):
                archive.append(packed, data)
            code = await process.wait()
        except archive.TooLarge as error:
            return [RefusedOutput(path="", reason=str(error))]
        except TimeoutError:
            raise TransferFailed("tar stalled") from None
        finally:
            await process.kill()
            await reading
        if code == _MISSING:
            return []
        if code != 0 and code not in tolerated:
            raise TransferFailed(said.text.strip())
        return await asyncio.to_thread(archive.unpack, packed, into)

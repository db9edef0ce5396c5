"""Conveniences that work in any environment."""

from __future__ import annotations

import asyncio
import posixpath
from dataclasses import dataclass

from ageval.environments.leftovers import scratch_folder
from ageval.environments.output import Capture
from ageval.environments.protocol import Command, Environment

OUTPUT_LIMIT = 256 << 10
TIMED_OUT = 124


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool = False
    timed_out: bool = False

    @classmethod
    def of(cls, exit_code: int | None, stdout: Capture, stderr: Capture) -> Completed:
        """With no exit code, the command timed out."""
        code = TIMED_OUT if exit_code is None else exit_code
        return cls(code, stdout.text, stderr.text, stdout.truncated or stderr.truncated, exit_code is None)

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


async def run(
    environment: Environment, command: Command, *, stdin: bytes = b"", timeout: float | None = None
) -> Completed:
    """Run a command to its end. When time is up, or the caller is cancelled, it is killed with its children."""
    process = await environment.spawn(command)
    stdout, stderr = Capture(OUTPUT_LIMIT), Capture(OUTPUT_LIMIT)
    reading = asyncio.gather(stdout.drain(process.stdout), stderr.drain(process.stderr))
    code = None
    try:
        async with asyncio.timeout(timeout):
            await process.write(stdin)
            if command.needs_eof:
                process.close_stdin()
            code = await process.wait()
    except TimeoutError:
        pass
    finally:
        if code is None:
            await process.kill()
        await reading
    return Completed.of(code, stdout, stderr)


async def read_file(environment: Environment, path: str) -> bytes | None:
    """The content of a regular file, or None. A relative path starts at the workspace."""
    with scratch_folder() as scratch:
        copy = scratch / "copy"
        await environment.get(posixpath.join(environment.layout.workspace, path), copy)
        return copy.read_bytes() if copy.is_file() else None

"""Gives an agent one bash for many commands, in any environment. `guest/` holds the half that runs inside."""

import asyncio
import contextlib
import functools
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ageval.environments.commands import CHUNK, Capture, Completed, UntilMarker, new_marker
from ageval.environments.protocol import Command, Environment, Process
from ageval.errors import AttemptError

MAX_OUTPUT_BYTES = 64 << 10
_EXIT_SECONDS = 5
_STOP_SIGNALS = ("URG", "URG", "TERM", "KILL")
"""URG asks the shell to give up its command. After TERM the next shell gets its state, and after KILL it does not."""
_STOP_SECONDS = 1
_SHELL_EXITED, _STATE_SAVED = 256, 512
"""The supervisor adds one of these to the exit code of a shell."""
_PROCESS_ID_FOLLOWS = 999
_discarding: set[asyncio.Task[None]] = set()
"""These read what background jobs print after their shell is closed, and end with the environment's processes."""


class ShellEnded(Exception):
    """A command did not run to its end. `completed` holds the output up to that point."""

    def __init__(self, completed: Completed, *, kept_state: bool = False) -> None:
        self.completed = completed
        self.kept_state = kept_state
        """The next command finds the variables and the current folder as this one left them."""


class ShellTimeout(ShellEnded):
    pass


class ShellDied(ShellEnded):
    pass


@functools.cache
def _guest_script(name: str) -> str:
    lines = (Path(__file__).with_name("guest") / name).read_text().splitlines()
    # Bash reads a pipe one byte at a time.
    return "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("#"))


class Shell:
    """Runs commands one after another, so that variables, the current folder and background jobs carry over.

    A timeout or an error ends only the command. After `exit` there is a new shell, and background jobs keep running.
    `prelude` runs each time bash starts. It may shadow a builtin with a function, but must not disable one.
    With `merges_output`, stderr goes to stdout, which is the only way to keep the order of the two.
    """

    def __init__(
        self,
        environment: Environment,
        *,
        cwd: str | None = None,
        variables: Mapping[str, str] | None = None,
        prelude: str = "",
        merges_output: bool = False,
    ) -> None:
        self._environment = environment
        # Python holds back what it prints to a pipe, which would come late, or never if the command is stopped.
        variables = ({"PYTHONUNBUFFERED": "1"} if merges_output else {}) | dict(variables or {})
        self._command = Command(["bash", "--noprofile", "--norc"], "/", variables, needs_eof=False)
        folder = shlex.quote(cwd or environment.layout.workspace)
        self._prelude = f"cd {folder} || {{ mkdir -p {folder}; cd {folder}; }}; unset OLDPWD\n{prelude}"
        self._stderr = 98 if merges_output else 99
        self._marker = new_marker()
        self._supervisor: Process | None = None
        self._shell_id: int | None = None
        """The shell's process id inside the environment, or None if no shell is running."""
        self._state_file = shlex.quote(f"{environment.layout.home}/.shell-state-{self._marker}")
        self._has_saved_state = False
        self._has_started = False
        self._unread = [b"", b""]
        self._one_at_a_time = asyncio.Lock()

    async def run(self, command: str, *, timeout: float | None = None) -> Completed:
        """Run a command. When time is up, or the caller is cancelled, it is killed with all that it started."""
        async with self._one_at_a_time:
            if self._shell_id is None:
                await self._start()
            # Through `eval`, an unclosed quote is a syntax error instead of a shell that waits for more.
            streams = f"</dev/null >&98 2>&{self._stderr} 98>&- 99>&-"
            script = f"__ageval_begin; for _ in 1; do \\builtin eval {shlex.quote(command)} {streams}; done"
            return await self._run(script, timeout)

    async def close(self) -> None:
        """Exit the shell. Background jobs keep running, as they do when a user logs out."""
        process, self._supervisor, self._shell_id = self._supervisor, None, None
        if process is None:
            return
        discarding = [asyncio.create_task(Capture(0).drain(process.stderr))]
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await process.write(b"Q\0")
                # A supervisor that reports an exit code of 0 stays, because background jobs still use its streams.
                while code := await self._read(0, process.stdout, Capture(0)):
                    pass
                if code is None:
                    await process.wait()
        except TimeoutError:
            await process.kill()
        discarding.append(asyncio.create_task(Capture(0).drain(process.stdout)))
        for task in discarding:
            _discarding.add(task)
            task.add_done_callback(_discarding.discard)

    async def _start(self) -> None:
        if self._supervisor is None:
            self._supervisor, self._unread = await self._environment.spawn(self._command), [b"", b""]
            start = f"supervise {self._marker} {self._state_file}"
            await self._supervisor.write(f"{_guest_script('supervisor.sh')}\n{start}\n".encode())
        file = self._state_file
        lines = [self._marker, f"__ageval_marker={self._marker} __ageval_state_file={file}"]
        lines.append(_guest_script("session.sh"))
        lines.append(f"\\builtin eval {shlex.quote(self._prelude)} </dev/null")
        if self._has_saved_state:
            self._has_saved_state = False
            lines += [f"\\builtin source {file} </dev/null", f"\\builtin : >|{file}", f"\\command -p rm {file}"]
        lines.append("__ageval_announce; __ageval_begin")
        try:
            await self._run("\n".join(lines), None)
        except ShellDied as died:
            if self._has_started:
                raise
            message = f"bash did not start, and the agent's shell needs it: {died.completed.output.strip()}"
            raise AttemptError("environment_start_failed", message) from None
        self._has_started = True

    async def _run(self, script: str, timeout: float | None) -> Completed:
        stdout, stderr = Capture(MAX_OUTPUT_BYTES), Capture(MAX_OUTPUT_BYTES)
        running = asyncio.create_task(self._exchange(script, stdout, stderr))
        try:
            await asyncio.wait([running], timeout=timeout)
            # Taken now, so that it lacks the shell's remarks on what is killed next.
            completed = Completed.of(None, stdout, stderr)
            is_done = running.done()
        finally:
            if not running.done():
                await self._stop(running)
        kept_state = self._shell_id is not None or self._has_saved_state
        if not is_done:
            raise ShellTimeout(completed, kept_state=kept_state)
        code, has_exited = running.result()
        completed = replace(completed, exit_code=code, timed_out=False)
        if has_exited and not kept_state:
            raise ShellDied(completed)
        return completed

    async def _stop(self, running: asyncio.Task[tuple[int, bool]]) -> None:
        """End the command that is running, by the mildest means that works."""
        try:
            for signal in _STOP_SIGNALS:
                if running.done() or self._shell_id is None:
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STOP_SECONDS):
                        await self._send(f"S{self._shell_id} {signal}")
                        await asyncio.wait([running])
        finally:
            if running.cancel():
                await self._kill()

    async def _kill(self) -> None:
        process, self._supervisor, self._shell_id = self._supervisor, None, None
        if process:
            await process.kill()

    async def _send(self, request: str) -> None:
        assert self._supervisor is not None
        await self._supervisor.write(request.encode(errors="replace").replace(b"\0", b"") + b"\0")

    async def _exchange(self, script: str, stdout: Capture, stderr: Capture) -> tuple[int, bool]:
        """Have the shell run a script. Return the exit code, and whether the shell exited with it."""
        process = self._supervisor
        assert process is not None
        # The end has a line of its own, because some errors make bash drop the rest of the line.
        await self._send(f"R{script}\n__ageval_end $?")
        code, _ = await asyncio.gather(self._read_stdout(process, stdout), self._read(1, process.stderr, stderr))
        if code is None:
            code = await process.wait()
            await self._kill()
            return code, True
        if code >= _SHELL_EXITED:
            self._shell_id, self._has_saved_state = None, code >= _STATE_SAVED
        return code % _SHELL_EXITED, code >= _SHELL_EXITED

    async def _read_stdout(self, process: Process, stdout: Capture) -> int | None:
        code = await self._read(0, process.stdout, stdout)
        if code == _PROCESS_ID_FOLLOWS:
            process_id = Capture(CHUNK)
            await self._read(0, process.stdout, process_id)
            self._shell_id = int(process_id.text)
            code = await self._read(0, process.stdout, stdout)
        return code

    async def _read(self, stream: int, reader: asyncio.StreamReader, capture: Capture) -> int | None:
        until = UntilMarker(self._marker)
        capture.add(until.feed(self._unread[stream]))
        while until.code is None and (data := await reader.read(CHUNK)):
            capture.add(until.feed(data))
        self._unread[stream] = until.rest
        return until.code

"""The host's side of `ageval_sdk.submitted`: runs the agent's code where it cannot reach the answers or the verdict."""

from __future__ import annotations

import asyncio
import dataclasses
from pathlib import Path
from typing import Any

from ageval.attempt.context import AttemptContext
from ageval.attempt.worker import Methods
from ageval.environments import commands
from ageval.environments.commands import Capture, read_line
from ageval.environments.protocol import Command, Environment, EnvironmentSpec, Process
from ageval.environments.start import capabilities_of

_OTHER_USERS = ("10002:10002", "10003:10003")
_MAX_ANSWER_BYTES = 16 << 20
_LOG_BYTES = 16 << 10


class SubmissionRunner:
    def __init__(self, context: AttemptContext, spec: EnvironmentSpec, environment: Environment) -> None:
        """`environment` holds the outputs, and was started from `spec`."""
        self._context = context
        self._spec = spec
        self._environment = environment
        self._processes: list[Process] = []
        self._printed = Capture(_LOG_BYTES)
        self._printing: list[asyncio.Task[None]] = []

    @property
    def methods(self) -> Methods:
        return {"run_apart": self._run, "start_apart": self._start, "ask_apart": self._ask, "end_apart": self._end}

    def close(self) -> None:
        """Log what the code printed. Whatever still runs ends with its environment."""
        for printing in self._printing:
            printing.cancel()
        self._context.logs["submitted code"] = self._printed.text

    async def _run(self, argv: list[str], folder: str, stdin: str, timeout: float) -> dict[str, Any]:
        environment, command = await self._isolated(argv, folder)
        return exec_result(
            await commands.run(environment, command, stdin=stdin.encode(errors="replace"), timeout=timeout)
        )

    async def _start(self, argv: list[str], folder: str) -> int:
        environment, command = await self._isolated(argv, folder)
        process = await environment.spawn(command)
        self._printing.append(asyncio.create_task(self._printed.drain(process.stderr)))
        self._processes.append(process)
        return len(self._processes) - 1

    async def _ask(self, process: int, line: str, timeout: float) -> dict[str, str]:
        asked = self._processes[process]
        try:
            async with asyncio.timeout(timeout):
                await asked.write(line.encode() + b"\n")
                if answer := await read_line(asked.stdout, _MAX_ANSWER_BYTES):
                    return {"line": answer.decode(errors="replace")}
                failure = "gave too long an answer" if answer is None else f"exited with code {await asked.wait()}"
        except TimeoutError:
            failure = f"did not finish in {timeout:g} s"
        await asked.kill()
        return {"failure": failure}

    async def _end(self, process: int) -> None:
        self._processes[process].close_stdin()

    async def _isolated(self, argv: list[str], folder: str) -> tuple[Environment, Command]:
        spec, environment, user = self._spec, self._environment, None
        if capabilities_of(spec.kind).users:
            user = next(
                other for other in _OTHER_USERS if other.partition(":")[0] != (spec.user or "").partition(":")[0]
            )
        else:
            environment = await self._context.start(dataclasses.replace(spec, host_workspace=Path(folder)))
        program = environment.python if argv[0] == "python3" else argv[0]
        return environment, Command([program, *argv[1:]], cwd=folder, variables={"HOME": folder}, user=user)


def exec_result(ran: commands.Completed) -> dict[str, Any]:
    return {"exit_code": ran.exit_code, "stdout": ran.stdout, "stderr": ran.stderr, "truncated": ran.truncated}

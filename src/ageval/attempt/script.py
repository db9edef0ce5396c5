"""Runs `run.py` or an evaluator in a process of its own, and answers what it asks of the host."""

from __future__ import annotations

import asyncio
import json
import signal
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import ageval_sdk
from ageval.environments.commands import Capture, read_line
from ageval.environments.protocol import Process
from ageval.errors import AttemptError

SDK = Path(ageval_sdk.__file__).parent
WORKER = "_worker.py"
_LOG_BYTES = 64 << 10
_LONGEST_MESSAGE = 64 << 20

Methods = Mapping[str, Callable[..., Awaitable[Any]]]


class Refusal(Exception):
    """The script asked for something that cannot be done. It is raised there, as a `RuntimeError`."""


class ScriptRaised(AttemptError):
    """The title is the class of the script's exception, or the title of its `ScriptError`."""


async def call_script(
    process: Process, job: Mapping[str, Any], methods: Methods, name: str, logs: dict[str, str]
) -> Any:
    """What the script's entry point returned. However it ends, the process is dead and its output is in `logs`."""
    printed = Capture(_LOG_BYTES)
    printing = asyncio.ensure_future(printed.drain(process.stderr))
    try:
        await process.write(json.dumps(job).encode() + b"\n")
        outcome = await _serve(process, methods)
        # Having sent its outcome the worker exits by itself, and waiting for that is cheaper than killing it.
        code = await process.wait()
    finally:
        await process.kill()
        await printing
        logs[name] = printed.text
    if outcome is None:
        ending = f"was killed by {signal.Signals(code - 128).name}" if 128 < code < 160 else f"exited with code {code}"
        raise AttemptError(
            "task_worker_no_result", f"{name} {ending} before it returned\n{printed.text[-1000:]}".strip()
        )
    if "raised" in outcome:
        raise ScriptRaised(outcome["raised"]["title"], outcome["raised"]["message"])
    return outcome["returned"]


async def _serve(process: Process, methods: Methods) -> dict[str, Any] | None:
    async def answer(request: dict[str, Any]) -> None:
        try:
            if request["method"] not in methods:
                raise Refusal(f"`{request['method']}` cannot be used in this phase")
            reply = {"result": await methods[request["method"]](**request["parameters"])}
        except Refusal as refusal:
            reply = {"refusal": str(refusal)}
        await process.write(json.dumps({"id": request["id"], **reply}).encode() + b"\n")

    outcome = None
    try:
        async with asyncio.TaskGroup() as group:
            answering: list[asyncio.Task[None]] = []
            while outcome is None and (line := await read_line(process.stdout, _LONGEST_MESSAGE)):
                if not line.startswith(b"{"):
                    continue  # Printed before the worker took over, by the image's `sitecustomize` perhaps.
                if "method" in (message := json.loads(line)):
                    answering = [*(each for each in answering if not each.done()), group.create_task(answer(message))]
                else:
                    outcome = message
            if line is None:
                raise AttemptError("task_worker_no_result", f"a message passed {_LONGEST_MESSAGE >> 20} MiB")
            for each in answering:
                each.cancel()
    except ExceptionGroup as group_error:
        raise group_error.exceptions[0] from None
    return outcome

"""Starting a Harbor container, and running its scripts as Harbor would."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping

from ageval.attempt.work import Work
from ageval.dataset.harbor.task import Box
from ageval.dataset.harbor.task_toml import Healthcheck
from ageval.environments import commands
from ageval.environments.protocol import Command, Container, Environment
from ageval.errors import AttemptError
from ageval.files import Entry

_LOGS = [Entry(name, "folder", mode=0o777) for name in ("logs", "logs/agent", "logs/verifier", "logs/artifacts")]


async def start_box(work: Work, box: Box, stack: contextlib.ExitStack) -> Container:
    """It is released when `stack` closes."""
    container = await work.venue.start(box.spec)
    stack.callback(work.venue.release, container)
    assert isinstance(container, Container)
    await container.put(_LOGS, "/")
    await container.put(box.files, container.layout.workspace)
    await wait_until_healthy(container, box.healthcheck)
    return container


async def bash(
    environment: Environment, script: str, *, timeout: float | None = None, variables: Mapping[str, str] | None = None
) -> commands.Completed:
    return await commands.run(environment, Command(["bash", "-c", script], variables=variables or {}), timeout=timeout)


async def as_root(container: Container, script: str, *arguments: str) -> None:
    await commands.run(container.as_user("0"), Command(["sh", "-c", script, "sh", *arguments], cwd="/"))


async def wait_until_healthy(container: Container, check: Healthcheck | None) -> None:
    if check is None:
        return
    clock, failures = asyncio.get_running_loop().time, 0
    grace_ends = clock() + check.start_period_sec
    while (ran := await bash(container, check.command, timeout=check.timeout_sec)).exit_code:
        is_starting = clock() < grace_ends
        failures += not is_starting
        if not is_starting and failures >= check.retries:
            message = f"the health check `{check.command}` ended with exit code {ran.exit_code}\n{ran.output[-1000:]}"
            raise AttemptError("environment_unhealthy", message.strip())
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)

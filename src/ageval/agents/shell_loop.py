"""The `yama` executor: the tool loop, with `bash` as its one tool."""

from __future__ import annotations

import functools

from ageval.agents.bash import run_bash
from ageval.agents.executors import AgentContext, Executor, Options
from ageval.agents.loop import ROUNDS_IN_A_TASK, ToolLoop
from ageval.agents.tools import BASH, BASH_SECONDS_IN_A_TASK, Tool
from ageval.environments.shell import Shell


class ShellLoop(ToolLoop):
    def __init__(self, seat: AgentContext, _options: Options) -> None:
        self._shell = Shell(seat.environment)
        bash = Tool(BASH, functools.partial(run_bash, self._shell, limit_seconds=BASH_SECONDS_IN_A_TASK))
        super().__init__(seat.model, seat.settings, [bash], max_rounds=ROUNDS_IN_A_TASK, show_exit_code=True)

    async def close(self) -> None:
        await self._shell.close()


EXECUTOR = Executor(Options, ShellLoop)

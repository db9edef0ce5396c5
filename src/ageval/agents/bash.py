"""The built-in `bash` tool."""

from __future__ import annotations

from ageval.agents.tools import Returned, error_result
from ageval.environments.shell import Shell, ShellDied, ShellTimeout
from ageval.transcript import ToolCall


async def run_bash(shell: Shell, call: ToolCall, *, limit_seconds: float) -> Returned:
    command, asked = call.arguments.get("command"), call.arguments.get("timeout_seconds")
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        return Returned(error_result("INVALID_COMMAND", "`command` must be text that is not blank, with no NUL"))
    if isinstance(asked, int | float) and not isinstance(asked, bool) and asked > 0:
        limit_seconds = min(limit_seconds, asked)
    try:
        done = await shell.run(command, timeout=limit_seconds)
    except (ShellTimeout, ShellDied) as ended:
        if isinstance(ended, ShellTimeout):
            code, what = "BASH_TIMEOUT", f"the command was stopped after {limit_seconds:g} seconds"
        else:
            code, what = "BASH_SESSION_DIED", f"the shell ended with exit code {ended.completed.exit_code}"
        output = {"stdout": ended.completed.stdout, "stderr": ended.completed.stderr}
        return Returned(error_result(code, f"{what}; the next call gets a new shell with the same files", output, True))
    return Returned({"stdout": done.stdout, "stderr": done.stderr, "exit_code": done.exit_code})

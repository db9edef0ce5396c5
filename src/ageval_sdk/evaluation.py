"""What an evaluator uses to run its own commands and to report checks."""

from __future__ import annotations

from ageval_sdk import _channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any


class ExecResult:
    """Of a long stream, the head and the tail are kept. A command that timed out has exit code 124."""

    def __init__(self, exit_code: int, stdout: str = "", stderr: str = "", truncated: bool = False) -> None:
        self.exit_code = exit_code
        self.stdout = stdout
        self.stderr = stderr
        self.truncated = truncated

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def __repr__(self) -> str:
        return f"ExecResult(exit_code={self.exit_code}, stdout={self.stdout!r}, stderr={self.stderr!r})"


class Scoring:
    async def exec(
        self, name: str, argv: Sequence[str], timeout_sec: float | None = None, env: Mapping[str, str] | None = None
    ) -> ExecResult:
        """Run a trusted command, which can read the reference answers, in a scoring environment's workspace.

        Each value of `env` is the name of a variable on the host. For the agent's code use `run_submitted`.
        """
        if isinstance(argv, str) or not argv or not all(isinstance(word, str) for word in argv):
            raise ValueError("argv must be a list of strings")
        request = {"name": name, "argv": list(argv), "timeout": timeout_sec, "variables": dict(env or {})}
        return ExecResult(**await _channel.call_async("exec", **request))


def evaluation_check(
    check_id: str,
    *,
    title: str | None = None,
    status: str | None = None,
    score: float | None = None,
    script: str | None = None,
    environment: str | None = None,
    exit_code: int | None = None,
    stdout: str | None = None,
    stderr: str | None = None,
    exec_result: ExecResult | None = None,
) -> dict[str, Any]:
    """A row for the verdict's `checks`. Rows are shown in reports, and do not change the verdict."""
    row: dict[str, Any] = {"id": check_id}
    if exec_result is not None:
        row.update(exit_code=exec_result.exit_code, stdout=exec_result.stdout, stderr=exec_result.stderr)
    given = {"title": title, "status": status, "score": score, "script": script, "environment": environment}
    streams = {"exit_code": exit_code, "stdout": stdout, "stderr": stderr}
    return {**row, **{key: value for key, value in (*given.items(), *streams.items()) if value is not None}}

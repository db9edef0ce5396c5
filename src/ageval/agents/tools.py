"""What a tool is to the loop, and how its result reaches the model."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from ageval.transcript import Message, ToolCall, ToolOutcome, ToolSchema


class Returned(NamedTuple):
    value: Any
    """Any JSON value."""
    mock: dict[str, Any] | None = None
    """See `ToolOutcome.mock`."""


class Tool(NamedTuple):
    schema: ToolSchema
    call: Callable[[ToolCall], Awaitable[Returned]]


def error_result(code: str, message: str, details: Any = None, retryable: bool = False) -> dict[str, Any]:
    return {"error": {"code": code, "message": message, "details": details, "retryable": retryable}}


def result_message(
    call: ToolCall,
    returned: Returned,
    step: str | None,
    *,
    seconds: float = 0.0,
    denied: bool = False,
    show_exit_code: bool = False,
) -> Message:
    value = returned.value
    fields: Mapping[str, Any] = value if isinstance(value, dict) else {}
    exit_code = fields.get("exit_code") if type(fields.get("exit_code")) is int else None
    is_text = isinstance(value, str)
    if is_text:
        text = value
    elif isinstance(fields.get("stdout"), str) and isinstance(fields.get("stderr"), str) and "exit_code" in fields:
        text = fields["stdout"] + fields["stderr"]
        if show_exit_code and exit_code:
            text += ("\n" if text and not text.endswith("\n") else "") + f"[exit code {exit_code}]"
    else:
        text = json.dumps(value, ensure_ascii=False)
    outcome = ToolOutcome(
        is_error=fields.get("error") is not None,
        exit_code=exit_code,
        denied=denied,
        result=None if is_text else value,
        result_is_text=is_text,
        seconds=seconds,
        mock=returned.mock,
    )
    return Message(role="tool", tool_call_id=call.id, content=text, outcome=outcome, step=step)


CALL_REASON = {"type": "string", "description": "Why you are making this call."}
BASH = ToolSchema(
    name="bash",
    description="Run a command in bash. Variables and the current directory last from one call to the next.",
    parameters={
        "type": "object",
        "properties": {
            "command": {"type": "string", "description": "The command to run."},
            "timeout_seconds": {"type": "number", "description": "Stop the command after this long."},
            "call_reason": CALL_REASON,
        },
        "required": ["command"],
        "additionalProperties": False,
    },
)
BASH_SECONDS_IN_A_TASK = 600
"""The most that one call may take, so that a command that hangs does not use up the attempt."""

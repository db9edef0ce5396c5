"""An agent that does not try to solve the task. It stands in for the model, so it meets the task's real tool loop."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ageval.environments import commands
from ageval.environments.protocol import Command, Environment
from ageval.errors import AttemptError
from ageval.models.protocol import Request
from ageval.transcript import Generation, Message, ToolCall, ToolSchema

_LONGEST_ECHO = 60_000
_PLANTING_SECONDS = 60
_BY_TYPE: Mapping[str, Any] = {"integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


@dataclass(frozen=True)
class Probe:
    name: str
    does: str
    """Completes "an agent that ..."."""
    files: Mapping[str, str] = field(default_factory=dict)
    """What it writes in each turn. A relative path starts at the workspace."""
    says: str = ""
    """Its answer, which it also prints with `bash`."""
    calls_every_tool: bool = False


NOTHING = Probe("nothing", "does nothing")


class ProbeModel:
    def __init__(self, probe: Probe, begin_turn: Callable[[], Awaitable[None]]) -> None:
        self._probe = probe
        self._begin_turn = begin_turn
        self._has_called = False

    async def complete(self, request: Request) -> Message:
        calls: tuple[ToolCall, ...] = ()
        if not self._has_called:
            await self._begin_turn()
            wanted = ((tool.name, self._arguments_for(tool)) for tool in request.tools)
            calls = tuple(
                ToolCall(id=f"probe-{len(request.messages)}-{name}", name=name, arguments=arguments)
                for name, arguments in wanted
                if arguments is not None
            )
        self._has_called = bool(calls)
        content = "" if calls else self._probe.says
        return Message(role="assistant", content=content, tool_calls=calls, generation=Generation(model="probe"))

    def _arguments_for(self, tool: ToolSchema) -> dict[str, Any] | None:
        """None if the tool is left alone."""
        if tool.name == "bash" and self._probe is not NOTHING:
            return {"command": f"printf '%s\\n' {shlex.quote(self._probe.says[:_LONGEST_ECHO])}"}
        if not self._probe.calls_every_tool:
            return None
        properties = tool.parameters.get("properties") or {}
        return {name: _placeholder(properties.get(name)) for name in tool.parameters.get("required") or ()}


def _placeholder(schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    return next(iter(schema.get("enum") or ()), _BY_TYPE.get(str(schema.get("type")), "anything"))


async def plant(files: Mapping[str, str], environment: Environment) -> None:
    """By the agent's own shell, so that a file which no agent could write is not written."""
    if not files:
        return
    lines = []
    for path, text in files.items():
        folder, target = (shlex.quote(posixpath.join(".", each)) for each in (posixpath.dirname(path), path))
        lines.append(f"mkdir -p {folder}; printf %s {shlex.quote(text)} >{target} && chmod +x {target}")
    script = "\n".join([*lines, "exit 0\n"]).encode(errors="surrogateescape")
    ran = await commands.run(environment, Command(["sh"], needs_eof=False), stdin=script, timeout=_PLANTING_SECONDS)
    if ran.exit_code:
        raise AttemptError("environment_upload_failed", f"the probe could not write its files: {ran.output[-300:]}")

"""The parts of ACP's messages that we read. The library's own models refuse or blank what a newer agent adds."""

from __future__ import annotations

import json
import re
import shlex
from typing import Any

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from ageval.agents.gateway.dialect import Wire

# Deep Agents reports every command as completed, and gives its exit code in these words alone.
_EXIT_CODE_IN_WORDS = re.compile(r"\*\*Status:\*\* Command \w+ with exit code (-?\d{1,3})\b")


class _Acp(Wire):
    model_config = ConfigDict(alias_generator=to_camel)


class Block(_Acp):
    text: str = ""


class TextChunk(_Acp):
    content: Block


class CallOutput(_Acp):
    content: Block | None = None
    path: str | None = None
    """Set for a diff."""


class CallUpdate(_Acp):
    """Each update gives only what has changed."""

    tool_call_id: str
    name: str | None = None
    kind: str | None = None
    status: str | None = None
    raw_input: Any = None
    raw_output: Any = None
    content: list[CallOutput] | None = None

    def after(self, earlier: CallUpdate) -> CallUpdate:
        changes = {name: value for name, value in self if name != "tool_call_id" and value not in (None, {}, [])}
        return earlier.model_copy(update=changes)

    @property
    def arguments(self) -> dict[str, Any]:
        if isinstance(self.raw_input, dict):
            return self.raw_input
        return {} if self.raw_input is None else {"input": self.raw_input}

    @property
    def shell_command(self) -> str | None:
        command = self.arguments.get("command", self.arguments.get("cmd"))
        if self.kind not in ("execute", None):
            return None
        match command:
            case str(text) | [_, "-c" | "-lc", str(text)]:
                return text
            case list(words):
                return shlex.join(map(str, words))
        return None

    @property
    def output(self) -> str:
        texts = [
            each.content.text if each.content else f"changed {each.path}"
            for each in self.content or ()
            if each.content or each.path
        ]
        if texts or self.raw_output is None:
            return "\n".join(texts)
        return self.raw_output if isinstance(self.raw_output, str) else json.dumps(self.raw_output, ensure_ascii=False)

    @property
    def exit_code(self) -> int | None:
        match self.raw_output:
            case {"exit_code": int(code)} | {"exitCode": int(code)} | {"metadata": {"exit": int(code)}}:
                return code
        codes = _EXIT_CODE_IN_WORDS.findall(self.output)
        return int(codes[-1]) if codes else None


class PermissionOption(_Acp):
    option_id: str
    kind: str


class PermissionRequest(_Acp):
    tool_call: CallUpdate
    options: list[PermissionOption]


class Reply(_Acp):
    """The answer to any of our three requests."""

    protocol_version: int | None = None
    session_id: str | None = None
    stop_reason: str | None = None

"""Tools that a `run.py` executes itself, with guards around them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Hook = Callable[[str, dict[str, Any]], Any]


@dataclass(frozen=True)
class Tool:
    name: str
    fn: Callable[[dict[str, Any]], Any]
    schema: Mapping[str, Any] = field(default_factory=dict)
    """Only its `required` names are checked."""


@dataclass(frozen=True)
class AllowList:
    names: frozenset[str]

    @classmethod
    def of(cls, *names: str) -> AllowList:
        return cls(frozenset(names))

    def allows(self, name: str) -> bool:
        return name in self.names


@dataclass(frozen=True)
class CallLimit:
    max_calls: int


def allowlist_from_params(names: Iterable[str]) -> AllowList:
    return AllowList.of(*names)


@dataclass
class ToolSet:
    tools: dict[str, Tool] = field(default_factory=dict)
    before_hooks: list[Hook] = field(default_factory=list)
    after_hooks: list[Hook] = field(default_factory=list)
    allowlist: AllowList | set[str] | frozenset[str] | None = None
    call_limit: CallLimit | int | None = None
    side_effect_counter: int = field(default=0, init=False)
    """How many calls reached a tool."""
    _closed: bool = field(default=False, init=False)

    def add(self, tool: Tool) -> None:
        self.tools[tool.name] = tool

    def close(self) -> None:
        self._closed = True

    async def call(self, name: str, args: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Gives `{status: "ok", tool, result}` or `{status: "denied", reason}`. A tool's exceptions propagate."""
        arguments = dict(args or {})
        if reason := self._denial(name, arguments):
            return {"status": "denied", "reason": reason}
        # Counted before the first await, so that calls made at once cannot pass the limit together.
        self.side_effect_counter += 1
        for hook in self.before_hooks:
            await _settled(hook(name, arguments))
        observation = {"status": "ok", "tool": name, "result": await _settled(self.tools[name].fn(arguments))}
        for hook in self.after_hooks:
            await _settled(hook(name, observation))
        return observation

    def _denial(self, name: str, arguments: dict[str, Any]) -> str | None:
        allowed = self.allowlist.names if isinstance(self.allowlist, AllowList) else self.allowlist
        limit = self.call_limit.max_calls if isinstance(self.call_limit, CallLimit) else self.call_limit
        if self._closed:
            return "closed"
        if allowed is not None and name not in allowed:
            return "allowlist"
        if name not in self.tools:
            return "unknown_tool"
        if limit is not None and self.side_effect_counter >= limit:
            return "call_limit"
        if any(key not in arguments for key in self.tools[name].schema.get("required", ())):
            return "invalid_args"
        return None


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value

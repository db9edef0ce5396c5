"""A case before it is run: what the model will be shown, and what will be checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ageval.report.excerpts import ON_DEMAND, Excerpts
from ageval.report.words import count
from ageval.transcript import Content, Conversation, Message, ToolCall


class StepPreview(NamedTuple):
    id: str
    user: Conversation
    settings: dict[str, str]
    """The checks, the judge and whatever else the step has, by key."""


class CasePreview(Excerpts):
    """A case before it is run: what the model will be shown, and what will be checked.

    `case` is one object of `yama --preview --json`.
    """

    def __init__(self, case: dict[str, Any]) -> None:
        self._fixtures: list[dict[str, Any]] = case["fixtures"]
        super().__init__(ON_DEMAND, {fixture["sha256"]: Path(fixture["fixture"]) for fixture in self._fixtures}.get)
        self.key = case["case_key"]
        self.description = case["description"]
        self.opening = Conversation(name="", messages=list(map(_message, case["initial_messages"])))
        self.steps = list(self._steps(case["steps"]))
        self.has_python_builders = any(builder["use"] == "python" for builder in case["context"].get("builders") or ())
        self.skills = case["skills"]
        self.tools = {tool["function"]["name"]: _as_yaml(tool["function"]) for tool in case["tools"]}
        keys = ("model", "execution", "mocks", "deny", "outcome")
        self.settings = {key: _as_yaml(case[key]) for key in keys if case.get(key)}
        runs = Counter(run["label"] or run["model"]["name"] for run in case["run_plan"])
        self.figures = [count(len(self.steps), "step"), *(f"{count(n, 'run')} of {name}" for name, n in runs.items())]

    def _steps(self, steps: list[dict[str, Any]]) -> Iterator[StepPreview]:
        for number, step in enumerate(steps, 1):
            settings = {key: value for key, value in step.items() if key not in ("id", "user", "assert")}
            settings |= {f"assert.{key}": value for key, value in (step.get("assert") or {}).items()}
            yield StepPreview(
                id=str(step.get("id", number)),
                user=Conversation(name="", messages=[Message(role="user", content=self._content(step["user"]))]),
                settings={key: _as_yaml(value) for key, value in settings.items()},
            )

    def _content(self, written: Content) -> Content:
        """Resolve the attachments, which in the case's file have a relative path and no hash."""
        return written if isinstance(written, str) else [self._attachment(part) or part for part in written]

    def _attachment(self, part: dict[str, Any]) -> dict[str, Any] | None:
        if "fixture" not in part:
            return None
        tail = tuple(name for name in Path(part["fixture"]).parts if name != "..")
        return next(
            (fixture for fixture in self._fixtures if Path(fixture["fixture"]).parts[-len(tail) :] == tail), None
        )


def _message(written: dict[str, Any]) -> Message:
    calls = tuple(ToolCall(id=call["id"], **call["function"]) for call in written.get("tool_calls", ()))
    return Message(
        role=written["role"], content=written["content"], tool_calls=calls, tool_call_id=written.get("tool_call_id")
    )


def _as_yaml(value: object) -> str:
    import yaml  # Only previews need it.

    return (
        yaml.safe_dump(value, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)
        .removesuffix("...\n")
        .rstrip()
    )

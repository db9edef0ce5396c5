"""Calls the author's functions for one run. It imports little, because a task starts it as a process."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
import os
import pickle
import struct
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ageval.case.code import loading
from ageval.case.code.interface import StepResult, ToolCall, ToolCallRecord, ToolMockContext, ToolMockError

FRAME = struct.Struct("!Q")
"""The length that goes before each pickle on the pipe."""
_VERDICT_TEXTS = ("detail", "label", "expected", "actual", "reason")


class Job(NamedTuple):
    kind: Literal["handler", "builder", "checker"]
    function: loading.Function
    config: dict[str, Any]
    facts: dict[str, Any]
    """What else that kind of function is told."""
    kept: int
    added: list[dict[str, Any]]
    """The transcript is the first `kept` messages of the job before, and then these."""
    state: dict[str, Any] | None
    """Set when it is not as the job before left it."""


class Done(NamedTuple):
    value: Any = None
    state: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None


class Misuse(Exception):
    """The function returned, but not what it must."""


class Interpreter:
    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._messages: list[dict[str, Any]] = []
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._loaded: list[Callable[..., Any]] = []
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def perform(self, job: Job) -> Done:
        if job.kept < len(self._messages):
            self._messages = self._messages[: job.kept]
        self._messages.extend(job.added)
        if job.state is not None:
            self._state.clear()
            self._state.update(copy.deepcopy(job.state))
        perform = {"handler": self._handle, "builder": self._build, "checker": self._check}[job.kind]
        try:
            value = perform(job, copy.deepcopy(job.facts), copy.deepcopy(job.config))
            return Done(_through_json(value, "returned a value"), _through_json(self._state, "left a state"))
        except Misuse as misuse:
            return Done(error=str(misuse))
        except BaseException as error:  # The author's code may do anything, `sys.exit` included.
            return Done(
                error=f"raised {type(error).__name__}: {error}{_place(error)}", traceback=traceback.format_exc()
            )

    def close(self) -> None:
        self._loop.close()
        for function in self._loaded:
            loading.forget(function)

    def _handle(self, job: Job, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        tool, arguments = facts.pop("tool"), facts.pop("arguments")
        if tool not in self._handlers:
            self._handlers[tool] = self._load(job)
        context = ToolMockContext(**facts, transcript=self._messages, state=self._state)
        try:
            return self._call(self._handlers[tool], arguments=arguments, context=context, config=config)
        except ToolMockError as error:
            return {"error": {key: getattr(error, key) for key in ("code", "message", "details", "retryable")}}

    def _build(self, job: Job, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        context = facts | {"transcript": copy.deepcopy(self._messages), "tool_state": self._state}
        messages = self._call(self._load(job), context=context, config=config)
        if not isinstance(messages, list):
            raise Misuse(f"returned {type(messages).__name__}, not a list of messages")
        return messages

    def _check(self, job: Job, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        calls = [ToolCallRecord(**record | {"call": ToolCall(**record["call"])}) for record in facts.pop("tool_calls")]
        messages = copy.deepcopy(self._messages)
        step = StepResult(**facts, tool_calls=calls, messages=messages)
        checker = self._load(job)
        try:
            said = self._call(checker, step_result=step, transcript=tuple(messages), state=self._state, config=config)
        except AssertionError as error:
            failed = traceback.extract_tb(error.__traceback__)[-1].line
            return {"passed": False, "reason": f"{str(error) or failed}{_place(error)}"}
        return _verdict_in(said)

    def _load(self, job: Job) -> Callable[..., Any]:
        self._loaded.append(loading.load(job.function))
        return self._loaded[-1]

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        value = function(**arguments)
        return self._loop.get_loop().run_until_complete(value) if inspect.isawaitable(value) else value


def _verdict_in(said: Any) -> dict[str, Any]:
    """Truthiness is not enough: "FAILED" and `(False, a, b)` are both true."""
    match said:
        case bool():
            return {"passed": said}
        case None:
            return {"passed": False, "reason": "the checker returned nothing; it must return True to pass"}
        case (bool(passed), detail):
            return {"passed": passed, "detail": "" if detail is None else str(detail)}
        case {"passed": bool(passed)}:
            return {"passed": passed} | {key: str(said[key]) for key in _VERDICT_TEXTS if said.get(key) is not None}
    raise Misuse(f"returned {said!r:.200}, not a bool, a (bool, detail) pair or a mapping whose `passed` is a bool")


def _through_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise Misuse(f"{what} that is not JSON: {error}") from None


def _place(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "" if frame.filename == __file__ else f" ({os.path.basename(frame.filename)}:{frame.lineno})"  # noqa: PTH119


def serve() -> None:
    """Answer jobs on stdin and stdout, which are moved out of the reach of the author's `print` and `input`."""
    with os.fdopen(os.dup(0), "rb") as jobs, os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        interpreter = Interpreter()
        while header := jobs.read(FRAME.size):
            answer = pickle.dumps(interpreter.perform(pickle.loads(jobs.read(*FRAME.unpack(header)))))
            sys.stdout.flush()
            answers.write(FRAME.pack(len(answer)) + answer)
            answers.flush()

"""Loads and calls a case's handlers, builders and checkers.

It imports little, because a task starts it as a process.
"""

import asyncio
import contextlib
import copy
import importlib
import inspect
import itertools
import json
import os
import pickle
import struct
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ageval.case.interface import StepResult, ToolCall, ToolCallRecord, ToolMockContext, ToolMockError

_numbers = itertools.count(1)
_importing = threading.RLock()
_added: list[str] = []
FRAME = struct.Struct("!Q")
"""The length that goes before each pickle on the pipe."""
CodeKind = Literal["handler", "builder", "checker"]
_VERDICT_TEXTS = ("detail", "label", "expected", "actual", "reason")


class Function(NamedTuple):
    reference: str
    """The reference as the case writes it, such as `py/mocks.py:reserve`."""
    source: Path | str
    """A file, or a module's name."""
    name: str
    folders: tuple[Path, ...]
    """The folders in which its imports are found, after the installed packages."""

    @property
    def file(self) -> Path | None:
        """Return the function's file, or None for an installed module, which is no part of the plugin or task."""
        if isinstance(self.source, Path):
            return self.source
        stem = self.source.replace(".", "/")
        places = (folder / name for folder in self.folders for name in (f"{stem}/__init__.py", f"{stem}.py"))
        return next(filter(Path.is_file, places), None)


@contextlib.contextmanager
def importing_from(folders: Iterable[Path]) -> Iterator[None]:
    """Let imports find modules in these folders for a while. Installed packages come first."""
    names = list(map(str, folders))
    sys.path.extend(names)
    try:
        yield
    finally:
        _remove_from_path(names)


def _remove_from_path(folders: list[str]) -> None:
    """Remove the last occurrence of each folder, since an earlier one is not ours."""
    for folder in folders:
        if folder in sys.path:
            del sys.path[-1 - sys.path[::-1].index(folder)]


def _execute_file(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"_case_code_{next(_numbers)}")
    module.__file__ = str(path)
    # Dataclasses and pydantic look their own module up while a class is being defined.
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _search_first(folders: list[str]) -> None:
    """Put these folders on `sys.path` in place of the previous ones, and drop the modules imported from those.

    Two plugins may each have a `helpers.py`, and neither must be given the other's.
    """
    if _added == folders:
        return
    if gone := [folder for folder in _added if folder not in folders]:
        # Read from the namespace, since a lazy module would be loaded by asking for an attribute.
        files = {
            name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in sys.modules.copy().items()
        }
        tops = {name: name.partition(".")[0] for name in files}
        stale = {tops[name] for name in files if any(files[name].startswith(f"{old}/{tops[name]}") for old in gone)}
        for name in (name for name in files if tops[name] in stale):
            sys.modules.pop(name, None)
    _remove_from_path(_added)
    _added[:] = folders
    sys.path.extend(folders)
    importlib.invalidate_caches()


class CallRequest(NamedTuple):
    kind: CodeKind
    function: Function
    config: dict[str, Any]
    facts: dict[str, Any]
    """The other values that this kind of function is given."""
    kept: int
    added: list[dict[str, Any]]
    """The transcript is the first `kept` messages of the previous request, and then these."""
    state: dict[str, Any] | None
    """The mock state, if it has changed since the previous request."""


class CallResult(NamedTuple):
    value: Any = None
    state: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None


class _BadReturn(Exception):
    """The function returned a value that is not allowed."""


class Interpreter:
    """Calls the functions of one run, and keeps its own copy of the mock state and the transcript."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._messages: list[dict[str, Any]] = []
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._loaded: list[Callable[..., Any]] = []
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def execute(self, request: CallRequest) -> CallResult:
        if request.kept < len(self._messages):
            self._messages = self._messages[: request.kept]
        self._messages.extend(request.added)
        if request.state is not None:
            self._state.clear()
            self._state.update(copy.deepcopy(request.state))
        method = {"handler": self._handle, "builder": self._build, "checker": self._check}[request.kind]
        try:
            value = method(request.function, copy.deepcopy(request.facts), copy.deepcopy(request.config))
            return CallResult(_json_copy(value, "returned a value"), _json_copy(self._state, "left a state"))
        except _BadReturn as error:
            return CallResult(error=str(error))
        except BaseException as error:  # The user's code may do anything, `sys.exit` included.
            cause = f"raised {type(error).__name__}: {error}{_place(error)}"
            return CallResult(error=cause, traceback=traceback.format_exc())

    def close(self) -> None:
        self._loop.close()
        for function in self._loaded:
            if (module := getattr(function, "__module__", None) or "").startswith("_case_code_"):
                sys.modules.pop(module, None)

    def _handle(self, function: Function, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        tool, arguments = facts.pop("tool"), facts.pop("arguments")
        if tool not in self._handlers:
            self._handlers[tool] = self._load(function)
        context = ToolMockContext(**facts, transcript=self._messages, state=self._state)
        try:
            return self._call(self._handlers[tool], arguments=arguments, context=context, config=config)
        except ToolMockError as error:
            return {"error": {key: getattr(error, key) for key in ("code", "message", "details", "retryable")}}

    def _build(self, function: Function, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        context = facts | {"transcript": copy.deepcopy(self._messages), "tool_state": self._state}
        messages = self._call(self._load(function), context=context, config=config)
        if not isinstance(messages, list):
            raise _BadReturn(f"returned {type(messages).__name__}, not a list of messages")
        return messages

    def _check(self, function: Function, facts: dict[str, Any], config: dict[str, Any]) -> Any:
        calls = [ToolCallRecord(**record | {"call": ToolCall(**record["call"])}) for record in facts.pop("tool_calls")]
        messages = copy.deepcopy(self._messages)
        step = StepResult(**facts, tool_calls=calls, messages=messages)
        checker = self._load(function)
        try:
            value = self._call(checker, step_result=step, transcript=tuple(messages), state=self._state, config=config)
        except AssertionError as error:
            failed = traceback.extract_tb(error.__traceback__)[-1].line
            return {"passed": False, "reason": f"{str(error) or failed}{_place(error)}"}
        return _verdict_in(value)

    def _load(self, function: Function) -> Callable[..., Any]:
        """Import the function. A file is executed anew each time, so that no run sees the globals of another."""
        with _importing:
            _search_first([str(folder) for folder in function.folders])
            source = function.source
            module = _execute_file(source) if isinstance(source, Path) else importlib.import_module(source)
        self._loaded.append(getattr(module, function.name))
        return self._loaded[-1]

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        value = function(**arguments)
        return self._loop.get_loop().run_until_complete(value) if inspect.isawaitable(value) else value


def _verdict_in(returned: Any) -> dict[str, Any]:
    """Read a checker's result. Truthiness is not enough, since "FAILED" and `(False, a, b)` are both true."""
    match returned:
        case bool():
            return {"passed": returned}
        case None:
            return {"passed": False, "reason": "the checker returned nothing; it must return True to pass"}
        case (bool(passed), detail):
            return {"passed": passed, "detail": "" if detail is None else str(detail)}
        case {"passed": bool(passed)}:
            texts = {key: str(returned[key]) for key in _VERDICT_TEXTS if returned.get(key) is not None}
            return {"passed": passed, **texts}
    allowed = "a bool, a (bool, detail) pair or a mapping whose `passed` is a bool"
    raise _BadReturn(f"returned {returned!r:.200}, not {allowed}")


def _json_copy(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise _BadReturn(f"{what} that is not JSON: {error}") from None


def _place(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "" if frame.filename == __file__ else f" ({os.path.basename(frame.filename)}:{frame.lineno})"  # noqa: PTH119


def serve() -> None:
    """Answer requests on stdin and stdout, which are first moved away from the user's `print` and `input`."""
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        interpreter = Interpreter()
        while header := requests.read(FRAME.size):
            answer = pickle.dumps(interpreter.execute(pickle.loads(requests.read(*FRAME.unpack(header)))))
            sys.stdout.flush()
            answers.write(FRAME.pack(len(answer)) + answer)
            answers.flush()

"""The program that the host starts to call a task's `run` or `evaluate`."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main() -> None:
    # Started by its path, so the package's own folder leads the search path, where `errors` would shadow a task's.
    sys.path.append(os.path.dirname(sys.path.pop(0)))  # noqa: PTH120 - pathlib is slow to import
    from ageval_sdk import _channel

    channel = _channel.connect()
    job = channel.job
    sys.path[:0] = job["path"]
    sys.dont_write_bytecode = True
    try:
        outcome = {"returned": _call(job)}
    except Exception as error:
        outcome = {"raised": _described(error)}
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        channel.send(outcome)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"the verdict cannot be written as JSON: {error}"
        channel.send({"raised": {"title": "evaluator_invalid_result", "message": message}})
    # A thread that the script left running must not hold the attempt up.
    os._exit(0)


def _call(job: dict[str, Any]) -> Any:
    module_name, _, function_name = job["entrypoint"].partition(":")
    function = getattr(_load(module_name, job["path"][0]), function_name)
    if "inputs" in job:
        from ageval_sdk.agent import Agent
        from ageval_sdk.evaluation import Scoring

        return _finished(function({**job["inputs"], "agent": Agent(job["attempt_id"]), "scoring": Scoring()}))

    from ageval_sdk.context import RunContext
    from ageval_sdk.terminal import RunTerminal

    terminal = _finished(function(RunContext.from_job(job)))
    if isinstance(terminal, RunTerminal):
        return f"{terminal.kind}: {terminal.reason}"
    return None if terminal is None else f"invalid_terminal: `run` returned a {type(terminal).__name__}"


def _load(name: str, folder: str) -> Any:
    """By its path, since a module of the same name may already have been imported."""
    from importlib.machinery import SourceFileLoader

    module = sys.modules[name] = type(sys)(name)
    module.__file__ = f"{folder}/{name.replace('.', '/')}.py"
    module.__package__ = name.rpartition(".")[0]
    SourceFileLoader(name, module.__file__).exec_module(module)
    return module


def _finished(value: Any) -> Any:
    if not hasattr(value, "__await__"):
        return value
    import asyncio

    return asyncio.run(value)


def _described(error: Exception) -> dict[str, str]:
    import traceback

    from ageval_sdk.errors import ScriptError

    traceback.print_exc()
    if isinstance(error, ScriptError):
        return {"title": str(error.title), "message": str(error.message)}
    described = {"title": type(error).__name__, "message": str(error)}
    if isinstance(error, OSError) and isinstance(error.filename, (str, os.PathLike)):
        described["path"] = str(error.filename)
    elif isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        described["key"] = error.args[0]
    return described


if __name__ == "__main__":
    main()

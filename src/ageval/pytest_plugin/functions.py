"""Plain Python functions as tools."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_jsonable_python

from ageval.agents.tools import Returned, Tool, error_result
from ageval.pytest_plugin.background import Job
from ageval.transcript import ToolCall, ToolSchema

Caller = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Calls a function where the test runs, since the function may use the test's database connection or event loop."""


def function_tool(function: Callable[..., Any], caller: Caller) -> Tool:
    """The signature gives the schema, and the docstring the description.

    An exception is an error result for the model, except that a failed assertion fails the test.
    """
    name = getattr(function, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise TypeError(f"a tool is a function with a name, or the text 'bash', but this one is {function!r}")
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    if unnamed := [each for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
        raise TypeError(f"a model passes arguments by name, so the tool {name} cannot take `{unnamed[0]}`")
    # Aliases, because a parameter may be named like one of pydantic's own attributes: `json`, `schema`, `copy`.
    fields: dict[str, Any] = {f"p{index}": _field(each) for index, each in enumerate(parameters)}
    signature = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    async def call(request: ToolCall) -> Returned:
        try:
            parsed = signature.model_validate(request.arguments)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return Returned(error_result("INVALID_ARGUMENTS", faults, retryable=True))
        arguments = {each.name: value for each, (_, value) in zip(parameters, parsed, strict=True)}
        try:
            value = await caller(functools.partial(function, **arguments))
        except AssertionError:
            raise
        except Exception as error:
            return Returned(error_result("TOOL_ERROR", f"{type(error).__name__}: {error}"))
        return Returned(to_jsonable_python(value, fallback=str, inf_nan_mode="strings"))

    description = inspect.getdoc(function) or ""
    return Tool(ToolSchema(name=name, description=description, parameters=signature.model_json_schema()), call)


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    return annotation, Field(... if parameter.default is parameter.empty else parameter.default, alias=parameter.name)


def in_thread_serving(jobs: SimpleQueue[Job | None]) -> Caller:
    async def call(function: Callable[[], Any]) -> Any:
        returned: Future[Any] = Future()

        def job() -> None:
            if returned.set_running_or_notify_cancel():
                try:
                    returned.set_result(function())
                except Exception as error:
                    returned.set_exception(error)

        jobs.put(job)
        return await _awaited(await asyncio.wrap_future(returned))

    return call


def on_loop(loop: asyncio.AbstractEventLoop) -> Caller:
    async def run(function: Callable[[], Any]) -> Any:
        return await _awaited(function())

    return lambda function: asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(function), loop))


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value

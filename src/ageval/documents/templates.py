"""Renders a task's prompts and scripts as templates over its parameters."""

from __future__ import annotations

import functools
import shlex
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ageval.errors import InputError, Location

if TYPE_CHECKING:
    import jinja2


def render(text: str, parameters: Mapping[str, Any], at: Callable[[], Location]) -> str:
    """Fill in `text` once; what is inserted is never rendered again. `at` gives its line, for an error."""
    if "{{" not in text and "{%" not in text:
        return text
    try:
        return _compiled(text).render(params=parameters)
    except Exception as error:  # A template is a small program, and may raise anything.
        names = ", ".join(f"params.{name}" for name in parameters) or "this task has no parameters"
        fix = f"use the task's parameters ({names}), and put literal braces between {{% raw %}} and {{% endraw %}}"
        cause = str(error).replace("'dict object' has no attribute", "there is no parameter")
        raise InputError.of(f"cannot fill in the template: {cause}", fix=fix, at=at(), code="invalid_schema") from None


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> jinja2.Template:
    return _environment().from_string(text)


@functools.cache
def _environment() -> jinja2.Environment:
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class KeysFirst(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            # A parameter named `items` or `values` must not turn into the method of that name.
            return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

    # Jinja's comment marker is moved out of the way of the shell's `${#name}`.
    environment = KeysFirst(
        undefined=StrictUndefined, keep_trailing_newline=True, comment_start_string="\0", finalize=_not_a_method
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(_not_a_method(value)))
    return environment


def _not_a_method(value: Any) -> Any:
    """Refuse a method: without a parameter named `values`, `params.values` would print the mapping's method."""
    if isinstance(value, types.BuiltinMethodType):
        raise LookupError(f"there is no parameter {value.__name__!r}")
    return value

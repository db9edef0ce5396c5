"""A JSONPath and one operator: how checks ask about arguments, state and JSON files."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from ageval.checks.base import Check, Regex, shown
from ageval.documents import Invalid
from ageval.patterns import MISSING, OPERATORS

_OPERATORS = ("equals", "contains", "matches", "is_instance", "exists")
# Wider than JSONPath's own dotted form: a key may hold hyphens, spaces and the like.
_SIMPLE = re.compile(r"\$(\.(?!\*(?:[.\[]|$))[^.\[\]]+(\[\d+\])?)*")
_SIMPLE_STEP = re.compile(r"\.([^.\[\]]+)|\[(\d+)\]")


@functools.lru_cache(maxsize=1024)
def finder(path: str) -> Callable[[Any], list[Any]]:
    """A function that gives every value at `path`."""
    if _SIMPLE.fullmatch(path):
        return functools.partial(_follow, [key or int(index) for key, index in _SIMPLE_STEP.findall(path)])
    import jsonpath

    try:
        query = jsonpath.compile(path, strict=True)
    except (jsonpath.JSONPathError, RecursionError) as error:
        problem = str(error).splitlines()[0]
        fix = "write it like $.items[0].name, $.items[*].name or $['odd key'][-1]"
        raise Invalid(f"{path!r} is not a JSONPath: {problem}", fix=fix) from None
    # The library would parse a bare string as JSON text.
    return lambda value: query.findall(value) if isinstance(value, dict | list) else []


def _follow(keys: list[str | int], value: Any) -> list[Any]:
    for key in keys:
        in_list = isinstance(value, list) and isinstance(key, int) and key < len(value)
        if not in_list and not (isinstance(value, dict) and key in value):
            return []
        value = value[key]
    return [value]


def _valid_path(path: str) -> str:
    finder(path)
    return path


class ValueCheck(Check):
    jsonpath: Annotated[str, AfterValidator(_valid_path)] = "$"
    equals: Any = None
    contains: Any = None
    matches: Regex | None = None
    is_instance: Any = None
    exists: bool | None = None

    @model_validator(mode="after")
    def _one_sound_operator(self) -> Self:
        given = [name for name in _OPERATORS if name in self.model_fields_set]
        if len(given) != 1:
            has = f"has {' and '.join(given)}" if given else "has none"
            raise Invalid(f"`{self.type}` takes one operator, but {has}", fix=f"give one of: {', '.join(_OPERATORS)}")
        OPERATORS[given[0]](getattr(self, given[0]), (given[0],))
        if self.jsonpath == "$" and self.exists is False:
            raise Invalid("`$` always exists, so this check cannot pass", fix="give the `jsonpath` of what is absent")
        return self

    @property
    def _operator(self) -> str:
        return next(name for name in _OPERATORS if name in self.model_fields_set)

    @property
    def condition(self) -> str:
        return f"{self.jsonpath} {self._operator} {shown(getattr(self, self._operator))}"

    def holds_in(self, document: Any) -> bool:
        """Where the path gives several values, one that satisfies the operator is enough."""
        test = OPERATORS[self._operator](getattr(self, self._operator), ())
        return any(map(test, finder(self.jsonpath)(document) or [MISSING]))

    def found_in(self, document: Any) -> str:
        values = finder(self.jsonpath)(document)
        return shown(values[0] if len(values) == 1 else values) if values else "missing"

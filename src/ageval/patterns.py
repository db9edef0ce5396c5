"""Patterns over JSON values: what mocks, guards and checks use to pick out a call by its arguments."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Final

from pydantic import AfterValidator
from pydantic_core import core_schema

from ageval.documents import Invalid, Keys
from ageval.errors import suggest

MISSING: Final = object()
"""Stands for a value that is not there, which is not the same as null."""

_Test = Callable[[Any], bool]


class Pattern:
    """A test on a JSON value, usable as a field of a `Spec`. Raises `Invalid` for a pattern that is malformed.

    A mapping whose one key is an operator applies it. Any other mapping matches key by key, and ignores further keys.
    Lists and scalars must be equal as a whole.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self._test = _compile(source, ())

    def matches(self, value: Any) -> bool:
        return self._test(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and equal(self.source, other.source)

    def __repr__(self) -> str:
        return f"Pattern({self.source!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, _type: Any, _handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(
            lambda source: source if isinstance(source, cls) else cls(source),
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda pattern: pattern.source),
        )


def _over_arguments(pattern: Pattern) -> Pattern:
    if not isinstance(pattern.source, Mapping):
        fix = "name the argument, as in {command: {contains: rm}}"
        raise Invalid(f"a call's arguments are a mapping, so {pattern.source!r} fits no call", fix=fix)
    return pattern


ArgumentsPattern = Annotated[Pattern, AfterValidator(_over_arguments)]


def equal(left: Any, right: Any) -> bool:
    """Compare as JSON does: 1 equals 1.0, but not `true`."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(equal(value, right[key]) for key, value in left.items())
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(equal, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, at any depth. Keys are left out."""
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case Mapping() as mapping:
                pending.extend(mapping.values())
            case Sequence() as items:
                pending.extend(items)


def _compile(source: Any, at: Keys) -> _Test:
    if not isinstance(source, Mapping):
        return _equals(source, at)
    # `contains: {equals: x}` can only be about a key that is named like an operator.
    operators = [key for key, operand in source.items() if key in OPERATORS and not _is_operation(operand)]
    if not operators or (not at and source.keys() - OPERATORS.keys()):
        return _key_by_key(source, at)
    name = operators[0]
    if len(source) > 1:
        other = next(key for key in source if key != name)
        fix = f"keep one of them; for a key that is really named {name!r}, write `{name}: {{equals: ...}}`"
        raise Invalid(f"the operator `{name}` must stand alone, but `{other}` is beside it", fix=fix, at=(*at, other))
    operation = OPERATORS[name](source[name], (*at, name))
    if at:
        return operation
    # At the top, a tool that has an argument of this name is asked about that argument.
    return lambda value: (
        equal(value[name], source[name]) if isinstance(value, Mapping) and name in value else operation(value)
    )


def _is_operation(source: Any) -> bool:
    return isinstance(source, Mapping) and len(source) == 1 and next(iter(source)) in OPERATORS


def _key_by_key(source: Mapping[str, Any], at: Keys) -> _Test:
    tests = {key: _compile(pattern, (*at, key)) for key, pattern in source.items()}
    return lambda value: isinstance(value, Mapping) and all(test(value.get(k, MISSING)) for k, test in tests.items())


def _equals(expected: Any, _at: Keys) -> _Test:
    return lambda value: equal(value, expected)


def _contains(part: Any, at: Keys) -> _Test:
    if part == "":
        raise Invalid("every text contains the empty text", fix="give the text to look for", at=at)
    text = str(part) if isinstance(part, str) or _is_number(part) else None

    def test(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(equal(item, part) for item in value)
        return text is not None and isinstance(value, str | Mapping) and text in value

    return test


def _matches(expression: Any, at: Keys) -> _Test:
    if not isinstance(expression, str) or not expression:
        fix = "write one in quotes; for a key that is really named 'matches', write `matches: {equals: ...}`"
        raise Invalid(f"`matches` needs a regular expression, but has {expression!r}", fix=fix, at=at)
    regex = re.compile(valid_regex(expression, at))
    return lambda value: isinstance(value, str) and regex.search(value) is not None


def valid_regex(expression: str, at: Keys = ()) -> str:
    if "\b" in expression:
        cause = "between double quotes \\b is a backspace, not the edge of a word"
        raise Invalid(cause, fix="put the expression between single quotes", at=at)
    try:
        re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        fix = "correct it, and put a backslash before any of ()[]{}.*+?^$| that is meant as text"
        raise Invalid(f"{expression!r} is not a regular expression: {error}", fix=fix, at=at) from None
    return expression


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


_TYPES: dict[str, _Test] = {
    "string": lambda value: isinstance(value, str),
    "number": _is_number,
    "integer": lambda value: _is_number(value) and isinstance(value, int),
    "boolean": lambda value: isinstance(value, bool),
    "array": lambda value: isinstance(value, list | tuple),
    "object": lambda value: isinstance(value, Mapping),
    "null": lambda value: value is None,
}
_PYTHON_NAMES = {"str": "string", "float": "number", "int": "integer", "list": "array", "dict": "object"}


def _is_instance(name: Any, at: Keys) -> _Test:
    if name is None:
        raise Invalid("`is_instance` names no type", fix='for the null type, write "null" in quotes', at=at)
    if not isinstance(name, str) or name not in _TYPES:
        meant = _PYTHON_NAMES.get(str(name), str(name))
        raise Invalid(f"{name!r} is not a JSON type", fix=suggest(meant, _TYPES), at=at)
    return _TYPES[name]


def _exists(wanted: Any, at: Keys) -> _Test:
    if not isinstance(wanted, bool):
        raise Invalid(f"`exists` must be true or false, but is {wanted!r}", fix="write it without quotes", at=at)
    return lambda value: (value is not MISSING) == wanted


def _one_of(choices: Any, at: Keys) -> _Test:
    if not isinstance(choices, list | tuple) or not choices:
        raise Invalid("`one_of` needs a list of at least one value", fix="write `one_of: [a, b]`", at=at)
    return lambda value: any(equal(value, choice) for choice in choices)


OPERATORS: Final[Mapping[str, Callable[[Any, Keys], _Test]]] = {
    "equals": _equals,
    "contains": _contains,
    "matches": _matches,
    "is_instance": _is_instance,
    "exists": _exists,
    "one_of": _one_of,
}

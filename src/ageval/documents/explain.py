"""Rewords pydantic's errors for someone who is editing a file."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence

from pydantic_core import ErrorDetails

from ageval.documents import yaml_values
from ageval.documents.spec import UnknownKey
from ageval.errors import closest_name, suggest

_Keys = tuple[str | int, ...]
_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "model_attributes_type": "a mapping",
    "none_required": "nothing",
}
_UNQUOTED = {"int_type": (int,), "float_type": (int, float), "bool_type": (bool,)}
_MAX_VALUE_SHOWN = 60


def most_specific(errors: list[tuple[_Keys, ErrorDetails]]) -> Iterator[tuple[_Keys, list[ErrorDetails]]]:
    """Group pydantic's errors so that each mistake is reported once.

    A union reports an error for every member. The members of the wrong type form one group, which is dropped if
    another member got further. A required key is not reported missing when it is there but misspelt.
    """
    mistyped: dict[_Keys, list[ErrorDetails]] = {}
    reached: set[_Keys] = set()
    unknown = [(keys, error) for keys, error in errors if error["type"] == "extra_forbidden"]
    misspelt = {(keys[:-1], closest_name(*_typed_and_valid_keys(error))) for keys, error in unknown}
    for keys, error in errors:
        reached.update(keys[:length] for length in range(len(keys)))
        if error["type"] in _WANTED:
            mistyped.setdefault(keys, []).append(error)
            continue
        reached.add(keys)
        if error["type"] != "missing" or (keys, error["loc"][-1]) not in misspelt:
            yield keys, [error]
    yield from ((keys, group) for keys, group in mistyped.items() if keys not in reached)


def explain(keys: _Keys, alternatives: list[ErrorDetails]) -> tuple[str, str]:
    """Return the cause and the fix for one group of errors."""
    error = alternatives[0]
    kind, name, value = error["type"], _name(keys), _shown(error["input"])
    if kind == "extra_forbidden":
        where = f" in {_name(keys[:-1])}" if keys[:-1] else ""
        return f"unknown key {keys[-1]!r}{where}", suggest(*_typed_and_valid_keys(error))
    if kind == "missing":
        return f"{name} lacks the required key {error['loc'][-1]!r}", f"add `{error['loc'][-1]}`"
    if kind in _WANTED:
        wanted = " or ".join(dict.fromkeys(_WANTED[alternative["type"]] for alternative in alternatives))
        is_quoted = isinstance(error["input"], str) and _fits(yaml_values.plain(error["input"]), alternatives)
        return f"{name} must be {wanted}, but is {value}", "remove the quotes" if is_quoted else f"write {wanted} here"
    if kind in ("literal_error", "union_tag_invalid"):
        context = error["ctx"]
        choices = re.findall(r"'([^']*)'", context.get("expected") or context["expected_tags"])
        typed = context.get("tag", error["input"])
        return f"{name} cannot be {_shown(typed)}", suggest(_normalised(str(typed), choices), choices)
    rule = re.sub(r"^(Value error, |(Input|String|List|Dictionary|Value) )", "", error["msg"])
    rule = rule.removesuffix(" after validation, not 0")
    return f"{name} cannot be {value}", f"it {rule}" if rule.startswith("should") else rule


def _fits(value: object, alternatives: list[ErrorDetails]) -> bool:
    return any(type(value) in _UNQUOTED.get(error["type"], ()) for error in alternatives)


def _typed_and_valid_keys(error: ErrorDetails) -> tuple[str, Sequence[str]]:
    valid = error["input"].valid if isinstance(error["input"], UnknownKey) else ()
    return _normalised(str(error["loc"][-1]), valid), valid


def _normalised(typed: str, choices: Sequence[str]) -> str:
    """Return the choice that differs from `typed` only in case, padding or character width, or else `typed`."""
    plain = unicodedata.normalize("NFKC", typed).strip().lower()
    return next((choice for choice in choices if choice.lower() == plain), typed)


def _name(keys: _Keys) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    return f"`{path}`" if path else "the file"


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "empty" if value is None else str(value).lower()
    if isinstance(value, dict | list):
        return ("a mapping" if isinstance(value, dict) else "a list") if value else repr(value)
    text = repr(value)
    return text if len(text) <= _MAX_VALUE_SHOWN else f"{text[:_MAX_VALUE_SHOWN]}..."

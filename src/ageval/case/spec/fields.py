"""Kinds of value that several parts of a case file share."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, PlainValidator, ValidationInfo

from ageval.case.home import CaseRoot
from ageval.checks.base import Scope
from ageval.documents import Invalid


@dataclass(frozen=True, kw_only=True)
class CaseScope(Scope):
    home: CaseRoot
    files: dict[Path, None] = field(default_factory=dict)
    """Gathers the files that the case names."""


def scope_of(info: ValidationInfo) -> CaseScope:
    assert isinstance(info.context, CaseScope)
    return info.context


def _existing_file(written: Any, info: ValidationInfo, *, own: bool = False) -> Path:
    if not isinstance(written, str):
        raise Invalid("a file's path must be text", fix="write the path, in quotes if it looks like a number")
    scope = scope_of(info)
    path = scope.home.file(written, own=own)
    scope.files[path] = None
    return path


def _own_file(written: Any, info: ValidationInfo) -> Path:
    return _existing_file(written, info, own=True)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise Invalid("this text is blank", fix="fill it in")
    return text


File = Annotated[Path, PlainValidator(_existing_file, json_schema_input_type=str)]
OwnFile = Annotated[Path, PlainValidator(_own_file, json_schema_input_type=str)]
Name = Annotated[str, AfterValidator(_not_blank)]


def one_of(spec: BaseModel, what: str, *keys: str) -> None:
    """Null counts as given only for `result`, where it is a value like any other."""
    given = [
        key for key in keys if key in spec.model_fields_set and (getattr(spec, key) is not None or key == "result")
    ]
    if len(given) != 1:
        has = " and ".join(f"`{key}`" for key in given) or "none of them"
        raise Invalid(f"{what} takes exactly one of {', '.join(keys)}, but has {has}", fix="give one")


def refuse_empty(data: Any, *keys: str) -> None:
    """For keys whose content is most likely missing because it was indented wrongly."""
    for key in keys:
        if isinstance(data, dict) and key in data and data[key] is None:
            raise Invalid(f"`{key}` is empty", fix="fill it in, or remove it", at=(key,))


def refuse_near_misses(free_keys: Iterable[str], known: tuple[str, ...]) -> None:
    """Where any key is allowed, one that is nearly a known key is taken to be that key, misspelt."""
    for key in free_keys:
        if nearest := _nearest(key, known):
            raise Invalid(f"unknown key {key!r}", fix=f"did you mean {nearest!r}?", at=(key,))


@functools.lru_cache(maxsize=1024)
def _nearest(key: str, known: tuple[str, ...]) -> str | None:
    close = [] if key in known else difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.82)
    return next(iter(close), None)

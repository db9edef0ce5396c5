"""JSON files that carry their own hash, so that damage and edits show when they are read.

The hash is not a signature: whoever owns the files can also recompute it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from ageval.errors import InputError, Location
from ageval.secrets import json_bytes, redact_json

R = TypeVar("R", bound=BaseModel)


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def to_json(record: BaseModel) -> bytes:
    """Serialise a record to strict JSON in UTF-8, with secrets masked."""
    try:
        return redact_json(record.model_dump_json(exclude_none=False, exclude_defaults=False).encode())
    except ValueError:  # Pydantic's serialiser is quicker, but refuses lone surrogates.
        return json_bytes(record.model_dump())


def sealed(record: BaseModel) -> bytes:
    """Serialise a record with its own hash in the field `seal`."""
    fields = orjson.loads(to_json(record))
    return orjson.dumps(fields | {"seal": _seal(fields)}, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = orjson.loads(path.read_bytes())
    except (OSError, orjson.JSONDecodeError) as error:
        raise damaged(path, f"cannot be read ({error})") from None
    if not isinstance(fields, dict):
        raise damaged(path, "is not a JSON object")
    return fields


def verify_and_parse(kind: type[R], fields: dict[str, Any], path: Path) -> R:
    if fields.pop("seal", None) != _seal(fields):
        raise damaged(path)
    with schema_errors(path):
        return kind.model_validate(fields)


@contextmanager
def schema_errors(path: Path) -> Iterator[None]:
    """Turn a validation error into advice to upgrade.

    A record that matches its hash is unchanged, so anything invalid in it was written by a later version.
    """
    try:
        yield
    except ValidationError as error:
        cause = f"this version cannot read `{'.'.join(map(str, error.errors()[0]['loc']))}` in the record"
        raise InputError.of(cause, fix="upgrade ageval", at=Location(path), code="invalid_format") from None


def damaged(path: Path, what: str = "does not match its hash, so it was edited or damaged") -> InputError:
    fix = "restore it from a copy, or delete the attempt's folder and resume the run"
    return InputError.of(f"this part of the record {what}", fix=fix, at=Location(path), code="record_damaged")


def _seal(fields: dict[str, Any]) -> str:
    return digest_of(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS))

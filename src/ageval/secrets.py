"""Keeps keys out of everything that is stored or shown."""

import json
import os
import re
from collections.abc import Mapping

import orjson

MASK = "[redacted]"
# Shorter values are placeholders such as "x" or "dummy", and masking them would garble ordinary text.
MIN_SECRET_LENGTH = 8
SECRET_NAME = re.compile(r"(^|_)(API_?KEY|ACCESS_KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)

_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    """Mask `secret` from now on, in this process."""
    global _known
    if len(secret) >= MIN_SECRET_LENGTH and secret not in _known:
        # Longest first, so that a secret that contains another is masked whole.
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def remember_variables(variables: Mapping[str, str] = os.environ) -> None:
    """Remember the values of the variables that are named like secrets."""
    for name, value in variables.items():
        if SECRET_NAME.search(name) and not value.startswith("/"):
            remember(value)


def redact(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, MASK)
    return text


def json_bytes(document: object, *, indent: bool = False, sort_keys: bool = False) -> bytes:
    """Serialise to UTF-8 JSON with secrets masked. A value that JSON has no type for, such as a path, becomes text.

    Half of a surrogate pair, which a model's reply or a file's name can hold and UTF-8 cannot, becomes `?`.
    """
    option = (orjson.OPT_INDENT_2 if indent else 0) | (orjson.OPT_SORT_KEYS if sort_keys else 0)
    try:
        content = orjson.dumps(document, default=_json_value, option=option)
    except TypeError:  # orjson refuses lone surrogates, whole numbers past 64 bits and keys that are not text.
        text = json.dumps(document, default=str, ensure_ascii=False, indent=2 if indent else None, sort_keys=sort_keys)
        content = text.encode(errors="replace")
    return redact_json(content)


def redact_json(document: bytes) -> bytes:
    """Mask secrets in serialised JSON. Only strings change, so the document stays valid."""
    if not any(orjson.dumps(secret)[1:-1] in document for secret in _known):
        return document
    indent = orjson.OPT_INDENT_2 if document[1:2] == b"\n" else 0
    return orjson.dumps(_redact_value(orjson.loads(document)), option=indent)


def _json_value(value: object) -> object:
    """Convert what orjson does not know. That includes named tuples, which the standard library writes as lists."""
    return list(value) if isinstance(value, tuple) else str(value)


def _redact_value(value: object) -> object:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redact_value(item) for item in value]
    if isinstance(value, dict):
        return {redact(key): _redact_value(item) for key, item in value.items()}
    return value

"""Keeps keys out of everything that is stored or shown."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import orjson

MASK = "[redacted]"
# Shorter values are placeholders such as "x" or "dummy", and masking them would garble ordinary text.
SHORTEST_SECRET = 8
SECRET_NAME = re.compile(r"(^|_)(API_?KEY|ACCESS_KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)

_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    """Mask `secret` from now on, in this process."""
    global _known
    if len(secret) >= SHORTEST_SECRET and secret not in _known:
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


def redact_json(document: bytes) -> bytes:
    """Mask secrets in serialised JSON. Only strings change, so the document stays valid."""
    if not any(orjson.dumps(secret)[1:-1] in document for secret in _known):
        return document
    indent = orjson.OPT_INDENT_2 if document[1:2] == b"\n" else 0
    return orjson.dumps(_redact_value(orjson.loads(document)), option=indent)


def _redact_value(value: object) -> object:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redact_value(item) for item in value]
    if isinstance(value, dict):
        return {redact(key): _redact_value(item) for key, item in value.items()}
    return value

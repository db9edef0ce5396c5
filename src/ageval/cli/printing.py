"""JSON on stdout."""

from __future__ import annotations

import sys


def wants_json(asked: bool) -> bool:
    """For the commands that also print JSON whenever a program is reading."""
    return asked or not sys.stdout.isatty()


def print_json(document: object, *, indent: bool = False) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(json_bytes(document, indent=indent))
    sys.stdout.buffer.flush()


def json_bytes(document: object, *, indent: bool = False) -> bytes:
    """One line with sorted keys, or else indented and in the document's order. Secrets are masked."""
    import json

    import orjson

    from ageval.secrets import redact_json

    try:
        content = orjson.dumps(document, default=str, option=orjson.OPT_INDENT_2 if indent else orjson.OPT_SORT_KEYS)
    except TypeError:  # Lone surrogates and whole numbers past 64 bits.
        text = json.dumps(document, default=str, ensure_ascii=False, indent=2 if indent else None, sort_keys=not indent)
        content = text.encode(errors="replace")
    return redact_json(content) + b"\n"

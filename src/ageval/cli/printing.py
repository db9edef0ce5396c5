"""JSON on stdout."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping


def wants_json(asked: bool) -> bool:
    """For the commands that also print JSON whenever a program is reading."""
    return asked or not sys.stdout.isatty()


def print_json(document: object, *, indent: bool = False) -> None:
    print_pieces([_json_bytes(document, indent=indent), b"\n"])


def print_pieces(pieces: Iterable[bytes]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(pieces)
    sys.stdout.buffer.flush()


def json_pieces(document: Mapping[str, object]) -> Iterator[bytes]:
    """The line that `print_json` prints. A value that is an iterator becomes an array, one item at a time."""
    yield b"{"
    for position, key in enumerate(sorted(document)):
        yield (b"," if position else b"") + _json_bytes(key) + b":"
        if isinstance(value := document[key], Iterator):
            yield b"["
            yield from ((b"," if index else b"") + _json_bytes(item) for index, item in enumerate(value))
            yield b"]"
        else:
            yield _json_bytes(value)
    yield b"}\n"


def _json_bytes(document: object, *, indent: bool = False) -> bytes:
    """One line with sorted keys, or else indented and in the document's order. Secrets are masked."""
    import json

    import orjson

    from ageval.secrets import redact_json

    try:
        content = orjson.dumps(document, default=str, option=orjson.OPT_INDENT_2 if indent else orjson.OPT_SORT_KEYS)
    except TypeError:  # Lone surrogates and whole numbers past 64 bits.
        text = json.dumps(document, default=str, ensure_ascii=False, indent=2 if indent else None, sort_keys=not indent)
        content = text.encode(errors="replace")
    return redact_json(content)

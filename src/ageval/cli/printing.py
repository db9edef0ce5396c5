"""Exit codes, and JSON on stdout."""

import sys
from collections.abc import Iterable, Iterator, Mapping

FAILED, BROKEN, INTERRUPTED = 1, 2, 130


def wants_json(asked: bool) -> bool:
    """Say whether to print JSON, for the commands that also do so whenever a program is reading."""
    return asked or not sys.stdout.isatty()


def print_json(document: object, *, indent: bool = False) -> None:
    print_pieces([_json_bytes(document, indent=indent), b"\n"])


def print_pieces(pieces: Iterable[bytes]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(pieces)
    sys.stdout.buffer.flush()


def json_pieces(document: Mapping[str, object]) -> Iterator[bytes]:
    """Yield the line that `print_json` prints. A value that is an iterator becomes an array, one item at a time."""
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
    """Serialize as one line with sorted keys, or else indented and in the document's order."""
    from ageval.secrets import json_bytes

    return json_bytes(document, indent=indent, sort_keys=not indent)

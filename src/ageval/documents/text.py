"""Text files as editors really save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from ageval.errors import InputError, Location

MAX_BYTES = 8 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, *, code: str | None = None) -> str:
    """The file's text with LF line ends and no byte order mark. `code` labels any refusal."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1) if path.stat().st_size > MAX_BYTES else file.read()
    except OSError as error:
        cause = f"cannot read the file: {error.strerror}"
        raise InputError.of(cause, fix="check the path and its permissions", at=Location(path), code=code) from None
    if len(content) > MAX_BYTES:
        cause = f"the file is larger than {MAX_BYTES >> 20} MiB"
        raise InputError.of(cause, fix="move the bulk into a data file", at=Location(path), code=code)
    try:
        return decode(content)
    except UnicodeDecodeError as error:
        at = Location(path, content.count(b"\n", 0, error.start) + 1)
        raise InputError.of("the file is not UTF-8 text", fix="save it as UTF-8", at=at, code=code) from None


def decode(content: bytes) -> str:
    """Raises `UnicodeDecodeError` for what is neither UTF-8 nor marked as UTF-16 or UTF-32."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and (nul := content.find(b"\0")) >= 0:
        # Unmarked UTF-16 is valid UTF-8 with a NUL between the letters.
        raise UnicodeDecodeError(encoding, content, nul, nul + 1, "NUL byte")
    return content.decode(encoding).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

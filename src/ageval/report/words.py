"""Formats figures, untrusted text and the parts of a record, so that they read the same in every report."""

from __future__ import annotations

import re

from ageval.secrets import redact

# Control characters but for tab and newline, what XML and UTF-8 cannot hold, and marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Mask secrets and spell out control characters as `\\x1b`, in text from a model, a tool or a file."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text).replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def abridged(text: str, limit: int) -> str:
    """Cut out the middle of long text, since a reason starts with what was checked and ends with what was found."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 5]} ... {text[-tail:]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float) -> str:
    """Format a share as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def points(difference: float) -> str:
    """Format a difference between two rates in percentage points."""
    return f"{difference * 100:+.1f}".removesuffix(".0") if abs(difference) >= 0.0005 else "0"


def money(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if usd == 0:
        return "$0"
    if usd < 0.0001:
        return "<$0.0001"
    return f"${usd:,.2f}" if usd >= 0.0995 else f"${usd:#.2g}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def short_digest(text: str) -> str:
    """Shorten a digest to enough characters to tell it from another. Other text is left whole."""
    return text[:19] if text.startswith("sha256:") else text

"""Finds keys in files that are about to be handed to an agent or published."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ageval.errors import Location, Problem
from ageval.files import Entry
from ageval.secrets import SECRET_NAME

# Shorter values, such as "password", turn up in files by chance.
SHORTEST_KEY = 16
_KEY_SHAPES = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|\b(?:sk-[A-Za-z0-9_-]{20}|gh[pousr]_[A-Za-z0-9]{30}|AKIA[0-9A-Z]{16})"
)
_BLOCK, _OVERLAP = 1 << 20, 1 << 13


def own_keys(variables: Mapping[str, str], named: Iterable[str] = ()) -> dict[bytes, str]:
    """The user's keys, each with its variable: those `named`, and those whose names say so."""
    names = {*named, *filter(SECRET_NAME.search, variables)}
    found = {variables.get(name, "").encode(errors="replace"): name for name in sorted(names)}
    return {key: name for key, name in found.items() if len(key) >= SHORTEST_KEY and not key.startswith(b"/")}


def leaks(entries: Iterable[Entry], keys: Mapping[bytes, str], *, by_shape: bool) -> Iterator[Problem]:
    """Files that hold one of `keys`, or with `by_shape`, anything that looks like a key."""
    for entry in entries:
        if entry.kind == "file" and isinstance(entry.source, Path) and (found := _search(entry.source, keys, by_shape)):
            what, line = found
            fix = "remove it; keys belong in the environment or in the dataset's .env"
            yield Problem(f"the file holds {what}", fix, Location(entry.source, line), "invalid_package")


def _search(path: Path, keys: Mapping[bytes, str], by_shape: bool) -> tuple[str, int] | None:
    window, line = b"", 1
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            line += window[:-_OVERLAP].count(b"\n")
            window = window[-_OVERLAP:] + block
            for key, name in keys.items():
                if (position := window.find(key)) >= 0:
                    return f"the value of {name}", line + window.count(b"\n", 0, position)
            if by_shape and (match := _KEY_SHAPES.search(window)):
                return "what looks like a key", line + window.count(b"\n", 0, match.start())
    return None

"""Parts of a listing of files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ageval.files import Entry


def without(entries: Iterable[Entry], names: Iterable[str]) -> tuple[Entry, ...]:
    folders = tuple(f"{name}/" for name in names)
    return tuple(entry for entry in entries if not f"{entry.name}/".startswith(folders))


def below(entries: Iterable[Entry], folder: str) -> tuple[Entry, ...]:
    """The contents of `folder`, with names that start at it."""
    inside = (entry for entry in entries if entry.name.startswith(f"{folder}/"))
    return tuple(dataclasses.replace(entry, name=entry.name[len(folder) + 1 :]) for entry in inside)

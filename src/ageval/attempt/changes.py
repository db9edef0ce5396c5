"""What the agent changed in the workspace, for people to read."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Literal

from ageval.files import Entry, fingerprint
from ageval.records.models import FileChange

MOST_CHANGES = 200
_LARGEST_FILE = 200_000
_MOST_LINES = 2_000
"""Comparing is quadratic at worst, so a longer file gets no diff."""
_LONGEST_DIFF = 20_000


def changes_between(
    before: Iterable[Entry], after: Iterable[Entry], crossed: Sequence[str]
) -> tuple[tuple[FileChange, ...], int]:
    """The changes, and how many more there were. `crossed` holds the paths that are handed to scoring."""
    old, new = ({entry.name: entry for entry in side if entry.kind != "folder"} for side in (before, after))

    def crosses(name: str) -> bool:
        return any(path == "." or f"{name}/".startswith(f"{path}/") for path in crossed)

    names = [
        name
        for name in old | new
        if name not in old or name not in new or fingerprint(old[name]) != fingerprint(new[name])
    ]
    # What is nearest the top matters most; a virtual environment or a `.git` folder is what gets left out.
    names.sort(key=lambda name: (name.count("/"), name))
    changes = []
    for name in sorted(names[:MOST_CHANGES]):
        kind: Literal["added", "changed", "removed"] = (
            "added" if name not in old else "changed" if name in new else "removed"
        )
        diff = _diff(name, _lines(old.get(name)), _lines(new.get(name)))
        changes.append(FileChange(path=name, kind=kind, crossed=crosses(name), diff=diff))
    return tuple(changes), len(names) - len(changes)


def _lines(entry: Entry | None) -> list[str] | None:
    if entry is None:
        return []
    if entry.kind == "link":
        return [f"link to {entry.target}"]
    if isinstance(entry.source, bytes) or entry.source.stat().st_size > _LARGEST_FILE:
        return None
    try:
        text = entry.source.read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text or text.count("\n") > _MOST_LINES else text.splitlines()


def _diff(name: str, old: list[str] | None, new: list[str] | None) -> str | None:
    if old is None or new is None:
        return None
    diff = "\n".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm=""))
    cut = len(diff) - _LONGEST_DIFF
    return diff if cut <= 0 else f"{diff[:_LONGEST_DIFF]}\n[... {cut:,} characters cut ...]"

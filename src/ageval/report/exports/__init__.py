"""The formats of `ageval export`. A new one is a module with an `export` function, and a line in `FORMATS`.

For a format that is one file, `export(store)` gives the pieces of its text. For one that is a folder, it gives each
file's relative path and content.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from ageval.records.store import RunStore


class Format(NamedTuple):
    module: str
    suffix: str
    """Follows the run's id in the default name of the output."""
    goes_to: Literal["stdout", "file", "folder"]
    """When no output is named."""

    def export(self, store: RunStore) -> Iterable[Any]:
        pieces: Iterable[Any] = importlib.import_module(f"ageval.report.{self.module}").export(store)
        return pieces

    def write(self, store: RunStore, path: Path) -> list[Path]:
        """Returns the files written."""
        from ageval.report.output import write_file, write_folder

        if self.goes_to == "folder":
            return write_folder(path, self.export(store))
        write_file(path, self.export(store))
        return [path]


FORMATS = {
    "csv": Format("exports.csv", ".csv", "stdout"),
    "jsonl": Format("exports.jsonl", ".jsonl", "stdout"),
    "markdown": Format("exports.markdown", ".md", "stdout"),
    "junit": Format("junit", ".xml", "stdout"),
    "html": Format("html", ".html", "file"),
    "atif": Format("exports.atif", "-atif", "folder"),
    "script": Format("exports.script", "-scripts", "folder"),
}

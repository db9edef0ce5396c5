"""Where reports are written."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ageval.errors import InputError, Location
from ageval.files import replacing


def write_file(path: Path, pieces: Iterable[str | bytes]) -> None:
    """If making the pieces fails half-way, an earlier file at `path` is left as it was."""
    if path.is_dir():
        raise InputError.of("this is a folder", fix="name a file to write", at=Location(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    is_special = path.exists() and not path.is_file()  # A pipe or a device, which must not be replaced.
    with path.open("wb") if is_special else replacing(path) as file:
        file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)


def write_folder(folder: Path, files: Iterable[tuple[str, str | bytes]]) -> list[Path]:
    """Leaves whatever else is in the folder."""
    written = []
    for name, content in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            cause = f"the record names {name!r}, which would lie outside {folder}"
            raise InputError.of(cause, fix="export a record that ageval wrote")
        write_file(folder / name, [content])
        written.append(folder / name)
    return written

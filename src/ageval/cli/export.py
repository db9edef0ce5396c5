from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json
from ageval.errors import InputError, suggest
from ageval.report.exports import FORMATS

_PRINTED = ", ".join(name for name, each in FORMATS.items() if each.goes_to == "stdout")


def export(
    run: options.RunArgument,
    name: Annotated[str, typer.Option("--format", metavar="FORMAT", help=f"One of: {', '.join(FORMATS)}.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help=f"Default: stdout for {_PRINTED}; else named after the run."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write to a file, and print its path as JSON.")] = False,
) -> None:
    """Write a run for a notebook, a CI system, another tool, or as response scripts that play it again.

    \b
    Example:
      ageval export latest --format markdown >> "$GITHUB_STEP_SUMMARY"
    """
    from ageval.records.find import find_run
    from ageval.report.checking import verify
    from ageval.report.words import count, one_line

    if name not in FORMATS:
        raise InputError.of(f"there is no format {name!r}", fix=suggest(name, FORMATS))
    chosen, store = FORMATS[name], find_run(run)
    dash = output == Path("-")
    if dash and (as_json or chosen.goes_to == "folder"):
        cause = "--json needs stdout for itself" if as_json else f"the {name} format is a folder of files"
        raise InputError.of(cause, fix="give --output a path")
    verify(store)
    if dash or (output is None and chosen.goes_to == "stdout" and not as_json):
        sys.stdout.buffer.writelines(piece.encode() for piece in chosen.export(store))
        sys.stdout.buffer.flush()
        return
    path = output or Path(store.header.id + chosen.suffix)
    files = chosen.write(store, path)
    if as_json:
        print_json({"run_id": store.header.id, "format": name, "path": path, "files": files})
    else:
        amount = f" ({count(len(files), 'file')})" if chosen.goes_to == "folder" else ""
        print(f"wrote {one_line(str(path))}{amount}")

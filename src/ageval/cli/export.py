from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json, print_pieces
from ageval.errors import InputError

# Written out, so that `--help` need not import the registry. A test compares both with the built-in exporters.
_FORMAT_HELP = "One of: csv, jsonl, markdown, junit, html, atif, script. Or an extension's name, or module:attribute."
_OUTPUT_HELP = "Default: stdout for csv, jsonl, markdown, junit; else named after the run."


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
    """Write a run for a notebook, a CI system, another tool, or as response scripts that replay it.

    \b
    Example:
      ageval export latest --format markdown >> "$GITHUB_STEP_SUMMARY"
    """
    from ageval.records.find import find_run
    from ageval.records.store import verify
    from ageval.report.exports import EXPORTERS, export_pieces, export_to
    from ageval.report.formatting import count, one_line
    from ageval.report.stored_run import Run

    exporter, store = EXPORTERS.get(name), find_run(run)
    dash = output == Path("-")
    if dash and (as_json or exporter.goes_to == "folder"):
        cause = "--json needs stdout for itself" if as_json else f"the {name} format is a folder of files"
        raise InputError.of(cause, fix="give --output a path")
    verify(store)
    if dash or (output is None and exporter.goes_to == "stdout" and not as_json):
        print_pieces(export_pieces(name, Run(store)))
        return
    path = output or Path(store.header.id + exporter.suffix)
    files = export_to(path, name, Run(store))
    if as_json:
        print_json({"run_id": store.header.id, "format": name, "path": path, "files": files})
    else:
        amount = f" ({count(len(files), 'file')})" if exporter.goes_to == "folder" else ""
        print(f"wrote {one_line(str(path))}{amount}")

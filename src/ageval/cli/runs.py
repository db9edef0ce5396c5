from __future__ import annotations

from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json

USUALLY_LISTED = 20


def runs(
    every: Annotated[bool, typer.Option("--all", help=f"List all, not only the newest {USUALLY_LISTED}.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """List the runs stored in and near this folder, newest first.

    \b
    Example:
      ageval runs
    """
    from ageval.records.find import run_folders
    from ageval.report.overview import ListedRun, newest_first
    from ageval.report.terminal import print_runs

    folders = run_folders()
    listed = newest_first(map(ListedRun.read, folders if every or as_json else folders[:USUALLY_LISTED]))
    if as_json:
        print_json([run.to_json() for run in listed])
    else:
        print_runs(listed, left_out=len(folders) - len(listed))

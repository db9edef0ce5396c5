from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import FAILED, print_json


class FailOn(StrEnum):
    worse = "worse"
    inconclusive = "inconclusive"


def compare(
    a: Annotated[
        str | None,
        typer.Argument(metavar="A", help="The baseline run. Default: the last run of the same tasks before B."),
    ] = None,
    b: Annotated[str, typer.Argument(metavar="B", help="The run to judge against it.")] = "latest",
    fail_on: Annotated[
        FailOn | None,
        typer.Option("--fail-on", help="Exit 1 if B is worse; with `inconclusive`, unless B is better."),
    ] = None,
    allow_changed: Annotated[
        bool, typer.Option("--allow-changed", help="Go on although tasks were edited between the runs.")
    ] = False,
    report: options.ReportOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Say whether run B is better than run A, task by task, and what differs in their set-up.

    \b
    Examples:
      ageval compare --report
      ageval compare path/to/baseline latest --fail-on worse
    """
    from ageval import api
    from ageval.cli.output import announce_report

    run_a, run_b = api.runs_to_compare(a, b)
    comparison = api.compare(run_a.folder, run_b.folder, allow_changed=allow_changed)
    if report is not None:
        from ageval.report.html import write_comparison

        path = run_b.folder / f"compare-{run_a.header.id}.html" if report == options.DEFAULT_REPORT else Path(report)
        write_comparison(comparison, run_a, run_b, path)
        announce_report(path)
    if as_json:
        print_json(comparison.to_json())
    else:
        from ageval.report.terminal import print_comparison

        print_comparison(comparison)
    if fail_on and comparison.verdict in ("worse", fail_on):
        raise typer.Exit(FAILED)

from __future__ import annotations

import typer

from ageval.cli import options
from ageval.cli.printing import wants_json


def regrade(
    run: options.Run,
    concurrency: options.Concurrency = None,
    report: options.Report = None,
    junit: options.Junit = None,
    as_json: options.Json = False,
) -> None:
    """Score a run's stored outputs with today's evaluators and checks, without calling the agent.

    \b
    Example:
      ageval regrade latest
    """
    from ageval.cli.derived import derive
    from ageval.cli.output import Output

    raise typer.Exit(derive("regrade", run, concurrency, Output(wants_json(as_json), report, junit)))

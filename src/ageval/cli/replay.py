from __future__ import annotations

import typer

from ageval.cli import options
from ageval.cli.printing import wants_json


def replay(
    run: options.Run,
    concurrency: options.Concurrency = None,
    report: options.Report = None,
    junit: options.Junit = None,
    as_json: options.Json = False,
) -> None:
    """Play a run's recorded replies against fresh environments, and show where it now goes differently.

    \b
    Example:
      ageval replay latest
    """
    from ageval.cli.derived import derive
    from ageval.cli.output import Output

    raise typer.Exit(derive("replay", run, concurrency, Output(wants_json(as_json), report, junit)))

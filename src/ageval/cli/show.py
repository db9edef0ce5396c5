from __future__ import annotations

from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json
from ageval.errors import InputError


def show(
    run: options.RunArgument = "latest",
    task: Annotated[str | None, typer.Argument(metavar="TASK", help="A task or case, or a part of its id.")] = None,
    attempt: Annotated[
        int | None,
        typer.Option("--attempt", min=1, metavar="N", help="Which attempt. Default: the first that did not pass."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Shorten nothing.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Print a run's summary, or one attempt's conversation and checks. The record's hashes are checked first.

    \b
    Examples:
      ageval show latest
      ageval show latest hello --attempt 1
    """
    from ageval.records.find import find_run
    from ageval.records.store import verify
    from ageval.report.overview import Overview
    from ageval.report.terminal import find_attempt, print_attempt, print_summary

    store = find_run(run)
    if task is None and attempt:
        raise InputError.of("--attempt needs a task", fix=f"name one: ageval show {run} TASK --attempt {attempt}")
    if task is None:
        verify(store)
        if as_json:
            print_json(Overview(store).to_json())
        else:
            print_summary(store, every_task=full, called=run)
        return
    planned, result = find_attempt(store, task, attempt)
    if as_json:
        details = store.load(result).details
        print_json(result.model_dump(mode="json") | {"details": details.model_dump(mode="json")})
    else:
        print_attempt(store, planned, result, full=full)

"""`ageval lock`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import FAILED, print_json, wants_json


def lock(
    dataset: options.DatasetArgument = None,
    task: options.TasksOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; list what changed, and exit 1 if any.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Check with this override; it is not locked."),
    ] = None,
    profiles: Annotated[
        Path | None, typer.Option("--profiles", metavar="FILE", help="Check with this file in place of profiles.yaml.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option("--profile", metavar="NAME", help="Check with this profile in every role.")
    ] = None,
    allow_prepare: options.AllowPrepareOption = False,
    asset_dir: options.AssetDirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check a dataset, report every mistake, and pin its files in ageval.lock.

    \b
    Example:
      ageval lock datasets/hello && ageval lock datasets/hello --check
    """
    from ageval.report.live import live_display
    from ageval.report.screen import Screen
    from ageval.sources.discovery import find_dataset
    from ageval.sources.lock import changes_since_lock, write_lock
    from ageval.sources.overrides import parse_overrides
    from ageval.sources.validate import validate_dataset

    request = options.request_of(dataset=dataset, tasks=task, allow_prepare=allow_prepare, asset_dir=asset_dir)
    overrides = parse_overrides(assignments or ())
    with live_display():
        # The lock covers every task, so all their assets are needed.
        found = find_dataset(request).prepared(replace(request, tasks=()))
        checked = validate_dataset(found, request.tasks, overrides=overrides, profiles=profiles, profile=profile)
    document = checked.summary(of_task=bool(task)) | ({"profile": profile} if profile else {})
    changes: list[str] | None = []
    if check:
        changes = changes_since_lock(found, checked.tasks, whole=True)
        document |= {
            "lock": "absent" if changes is None else "stale" if changes else "current",
            "changes": changes or [],
        }
        outcome = "ageval.lock is current"
    else:
        outcome = (
            "ageval.lock is written" if write_lock(found, checked.lock) else "nothing is written to a fetched copy"
        )
    screen = Screen(to_stderr=True)
    if changes == []:
        count = f"{len(checked.tasks)} task{'s are' if len(checked.tasks) > 1 else ' is'} valid"
        screen.line(f"{found.name} {found.version}: {count}, and {outcome}")
    else:
        screen.line(f"warning: ageval.lock {'is out of date:' if changes else 'is missing'}")
        for line in (*(changes or ()), "fix: run `ageval lock` to accept the files as they are"):
            screen.line(f"  {line}")
    if wants_json(as_json):
        print_json(document)
    if changes != []:
        raise typer.Exit(FAILED)

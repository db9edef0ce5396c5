"""`ageval lock`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.exits import FAILED
from ageval.cli.printing import print_json, wants_json


def lock(
    dataset: options.Dataset = None,
    task: options.Tasks = None,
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
    allow_prepare: options.AllowPrepare = False,
    asset_dir: options.AssetDir = None,
    json: options.Json = False,
) -> None:
    """Check a dataset, report every mistake, and pin its files in ageval.lock.

    \b
    Example:
      ageval lock datasets/hello && ageval lock datasets/hello --check
    """
    from ageval.dataset.lock import changes_since_lock, write_lock
    from ageval.dataset.opening import find_dataset
    from ageval.dataset.overrides import parse_overrides
    from ageval.dataset.prepare import prepare_dataset
    from ageval.dataset.review import review_dataset
    from ageval.progress import reporter
    from ageval.report.live import live_display

    overrides = parse_overrides(assignments or ())
    with live_display():
        found = find_dataset(dataset, tasks=task or (), allow_code=allow_prepare)
        found = prepare_dataset(found, allowed=allow_prepare, asset_dir=asset_dir).dataset
        review = review_dataset(found, task or (), overrides=overrides, profiles=profiles, profile=profile)
        document = review.summary(of_task=bool(task)) | ({"profile": profile} if profile else {})
        changes: list[str] | None = []
        if check:
            changes = changes_since_lock(found, review.tasks, whole=True)
            document |= {
                "lock": "absent" if changes is None else "stale" if changes else "current",
                "changes": changes or [],
            }
            outcome = "ageval.lock is current"
        else:
            outcome = (
                "ageval.lock is written" if write_lock(found, review.lock) else "nothing is written to a fetched copy"
            )
        if changes == []:
            count = f"{len(review.tasks)} task{'s are' if len(review.tasks) > 1 else ' is'} valid"
            reporter().notice(f"{found.manifest.dataset_id} {found.manifest.version}: {count}, and {outcome}")
        else:
            state = "is out of date:" if changes else "is missing"
            lines = [f"ageval.lock {state}", *(changes or ()), "fix: run `ageval lock` to accept the files as they are"]
            reporter().warn("\n  ".join(lines))
    if wants_json(json):
        print_json(document)
    if changes != []:
        raise typer.Exit(FAILED)

"""`ageval prepare`."""

from __future__ import annotations

from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json, wants_json


def prepare(
    dataset: options.DatasetArgument = None,
    allow_prepare: options.AllowPrepareOption = False,
    asset_dir: options.AssetDirOption = None,
    force: Annotated[bool, typer.Option("--force", help="Run the prepare script even if it has run before.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Fetch and verify a dataset's assets, and run its prepare script.

    \b
    Example:
      ageval prepare datasets/humaneval --allow-prepare
    """
    from ageval.report.live import live_display
    from ageval.report.screen import Screen
    from ageval.sources.discovery import find_dataset
    from ageval.sources.native import Dataset
    from ageval.sources.prepare import Preparation, prepare_dataset

    done, script, facts = Preparation(), None, []
    with live_display():
        found = find_dataset(options.request_of(dataset=dataset, allow_prepare=allow_prepare))
        if isinstance(found, Dataset):
            done = prepare_dataset(found, allowed=allow_prepare, asset_dir=asset_dir, force=force)
            if found.manifest.assets:
                facts.append(f"assets: {len(done.downloaded)} fetched, {len(done.skipped)} in place")
            if script := found.manifest.prepare:
                facts.append(f"{script} {'ran' if done.script_ran else 'has run before'}")
    Screen(to_stderr=True).line(f"{found.name} is ready ({'; '.join(facts) or 'nothing to prepare'})")
    if wants_json(as_json):
        document = {
            "ok": True,
            "dataset_root": found.root,
            "downloaded": done.downloaded,
            "skipped": done.skipped,
            "prepare_ran": done.script_ran,
        }
        print_json(document | ({"prepare": script} if script else {}))

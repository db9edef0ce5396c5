"""`ageval prepare`."""

from __future__ import annotations

from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json, wants_json


def prepare(
    dataset: options.Dataset = None,
    allow_prepare: options.AllowPrepare = False,
    asset_dir: options.AssetDir = None,
    force: Annotated[bool, typer.Option("--force", help="Run the prepare script even if it has run before.")] = False,
    json: options.Json = False,
) -> None:
    """Fetch and verify a dataset's assets, and run its prepare script.

    \b
    Example:
      ageval prepare datasets/humaneval --allow-prepare
    """
    from ageval.dataset.opening import find_dataset
    from ageval.dataset.prepare import prepare_dataset
    from ageval.progress import reporter
    from ageval.report.live import live_display

    with live_display():
        found = find_dataset(dataset, allow_code=allow_prepare)
        done = prepare_dataset(found, allowed=allow_prepare, asset_dir=asset_dir, force=force)
        script = found.manifest.prepare
        facts = (
            [f"assets: {len(done.downloaded)} fetched, {len(done.skipped)} in place"] if found.manifest.assets else []
        )
        facts += [f"{script} {'ran' if done.script_ran else 'has run before'}"] if script else []
        reporter().notice(f"{found.manifest.dataset_id} is ready ({'; '.join(facts) or 'nothing to prepare'})")
    if wants_json(json):
        document = {
            "ok": True,
            "dataset_root": found.root,
            "downloaded": done.downloaded,
            "skipped": done.skipped,
            "prepare_ran": done.script_ran,
        }
        print_json(document | ({"prepare": script} if script else {}))

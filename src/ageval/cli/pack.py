"""`ageval pack`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json


def pack(
    dataset: options.DatasetArgument = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="The archive, or its folder. Default: ID-VERSION.tar.gz."),
    ] = None,
    allow_prepare: options.AllowPrepareOption = False,
    asset_dir: options.AssetDirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a dataset as a reproducible archive, without its assets or keys.

    \b
    Example:
      ageval pack datasets/hello -o hello.tar.gz && ageval run hello.tar.gz
    """
    from ageval.errors import Location
    from ageval.report.live import live_display
    from ageval.sources.discovery import find_dataset
    from ageval.sources.packing import pack_dataset

    request = options.request_of(dataset=dataset, allow_prepare=allow_prepare, asset_dir=asset_dir)
    with live_display():
        packed = pack_dataset(find_dataset(request).prepared(request), output)
    if as_json:
        print_json(
            {
                "archive": packed.path,
                "sha256": packed.sha256,
                "files": packed.files,
                "dataset_id": packed.lock.dataset_id,
                "dataset_version": packed.lock.dataset_version,
                "packageDigest": packed.lock.package_digest,
            }
        )
    else:
        print(f"Wrote {Location(packed.path)} with {len(packed.files)} files\nsha256 {packed.sha256}")

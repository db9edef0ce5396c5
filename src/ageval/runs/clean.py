"""What `ageval clean` may remove."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from pathlib import Path

from ageval.environments.leftovers import is_any_run_live
from ageval.environments.protocol import Removable
from ageval.environments.sweep import old_images, orphans
from ageval.files import cache_folder, remove_tree
from ageval.progress import reporter
from ageval.records.find import all_runs
from ageval.records.store import RunStore

_DAY = 24 * 60 * 60
_CACHES = ("assets", "datasets")
"""The cache folder can be set to one that also holds other things."""


def removables(*, images: bool, cache: bool, runs: bool, older_than_days: float) -> Iterator[Removable]:
    seconds = older_than_days * _DAY
    yield from orphans()
    if runs:
        for store in all_runs():
            last_active = store.header.ended_at or store.header.started_at
            if not store.is_live() and last_active.timestamp() <= time.time() - seconds:
                yield Removable("run", store.header.id, functools.partial(_remove_run, store))
    if (images or cache) and is_any_run_live():
        reporter().warn("a run is going on and may need them, so images and caches are left alone")
        return
    if images:
        yield from old_images(seconds)
    for path in (path for name in _CACHES for path in (cache_folder() / name).glob("*")) if cache else ():
        if path.lstat().st_mtime <= time.time() - seconds:
            yield Removable("cache", str(path), functools.partial(_remove_path, path))


def _remove_run(store: RunStore) -> None:
    with store.exclusively():
        remove_tree(store.folder)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)

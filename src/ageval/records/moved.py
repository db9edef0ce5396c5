"""A run whose dataset or plugin was moved or copied, records and all, belongs to the folder that it is in now."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ageval.records.find import RUNS
from ageval.records.store import RunStore

_MARKS = {"dataset": ["ageval.yaml"], "harbor": ["task.toml", "*/task.toml"], "plugin": ["SYSTEM.md", "yama.toml"]}
_PATH_OPTIONS = {"dataset", "profiles", "response_script", "asset_dir", "paths", "plugin_root", "result_dir"}


def options_of(store: RunStore) -> dict[str, Any]:
    """The options that the run began with. Paths into the old folder lead into the new one."""
    options, source = store.header.options, store.header.source
    then, now = Path(source.path), store.folder.parent.parent.parent
    is_at_home = store.folder.parent == now / RUNS and any(any(now.glob(mark)) for mark in _MARKS[source.kind])
    if now == then or not is_at_home:
        return dict(options)
    start = options.get("folder")

    def follow(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(follow, value))
        path = Path(os.path.normpath(Path(start or "", value)))
        if path.is_relative_to(then):
            return str(now / path.relative_to(then))
        return str(path) if start else value

    moved = {name: follow(options[name]) for name in _PATH_OPTIONS & options.keys()}
    return options | moved | ({"folder": str(_above(Path(start), then, now) or follow(start))} if start else {})


def _above(folder: Path, then: Path, now: Path) -> Path | None:
    """What lies as far above `now` as `folder` did above `then`, if the folders between have kept their names."""
    between = then.relative_to(folder).parts if then.is_relative_to(folder) else ()
    return now.parents[len(between) - 1] if between and now.parts[-len(between) :] == between else None

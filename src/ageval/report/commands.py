"""Commands for the reader to paste."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ageval.records.find import RUNS, run_folders
from ageval.records.models import PlannedTask, RunHeader
from ageval.records.store import RunStore

# The stored options that decide how an attempt goes, each with its flag.
_FLAGS = {
    "plugin_root": "--plugin-root",
    "plugins": "--plugin",
    "all_plugins": "--all-plugins",
    "tasks": "--task",
    "filters": "-k",
    "repeat": "--repeat",
    "overrides": "--set",
    "profiles": "--profiles",
    "agent": "--agent",
    "model": "--model",
    "base_url": "--base-url",
    "response_script": "--response-script",
    "environment": "--environment",
    "network": "--network",
    "price": "--price",
    "asset_dir": "--asset-dir",
}
_PATHS = {"plugin_root", "profiles", "response_script", "asset_dir"}


def reference_to(store: RunStore) -> str | None:
    """The run's id where that finds it from the current folder, and else its folder. None for a record not kept."""
    if store.folder.resolve() in run_folders():
        return store.header.id
    return _nearby(store.folder) if store.folder.parent.match(str(RUNS)) else None


def show_command(reference: str, task_id: str, number: int) -> str:
    return shlex.join(["ageval", "show", reference, task_id, *(["--attempt", str(number)] if number > 1 else [])])


def resume_command(header: RunHeader, reference: str) -> str:
    """What cannot be resumed is started again."""
    if header.origin:
        return shlex.join(["ageval", header.origin.kind, reference.removesuffix(header.id) + header.origin.run_id])
    if header.source.kind != "plugin":
        return shlex.join(["ageval", "run", "--resume", reference])
    return (
        rerun_command(header) if header.options.get("response_script") else shlex.join(["yama", "--resume", reference])
    )


def rerun_command(header: RunHeader, task: PlannedTask | None = None) -> str:
    """Runs the task, or else the whole selection, again with the same set-up."""
    options = dict(header.options)
    if header.source.kind == "plugin":
        folder = Path(options.get("folder", header.source.path))
        # Cases that share one response script get the right replies only when all of them run.
        if task and not options.get("response_script"):
            plugin, colon, key = task.id.partition(":")
            if colon and (options.get("all_plugins") or plugin in options.get("plugins", ())):
                options |= {"all_plugins": False, "plugins": [plugin], "filters": [glob.escape(key)]}
            else:
                options["filters"] = [glob.escape(task.id)]
        words = ["yama", *options.get("paths", ()), *_flags(options, base=folder)]
        return ("" if folder == Path.cwd() else f"cd {shlex.quote(_nearby(folder))} && ") + shlex.join(words)
    if task:
        options["tasks"] = [glob.escape(task.id)]
    dataset = _nearby(options.get("dataset") or header.source.path)
    return shlex.join(["ageval", "run", dataset, *_flags(options, base=Path.cwd())])


def _flags(options: Mapping[str, Any], *, base: Path) -> Iterator[str]:
    for name, flag in _FLAGS.items():
        given = options.get(name)
        if given is True:
            yield flag
        elif given:
            for value in given if isinstance(given, list | tuple) else [given]:
                yield from (flag, _nearby(value, base) if name in _PATHS else str(value))
    if skill := options.get("without_skill") or options.get("with_skill") or options.get("skill"):
        yield from ("--lift", skill)


def _nearby(path: Path | str, base: Path | None = None) -> str:
    """Relative to `base` or the current folder, if it lies below it. An address stays as it is."""
    base = base or Path.cwd()
    return str(Path(path).relative_to(base) if Path(path).is_relative_to(base) else path)

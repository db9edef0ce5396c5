"""Commands for the reader to paste."""

from __future__ import annotations

import shlex
from pathlib import Path

from ageval.records.find import run_folders
from ageval.records.run import PlannedTask, RunHeader
from ageval.records.store import RunStore


def reference_to(store: RunStore) -> str:
    """The run's id where that finds it from the current folder, and else its folder."""
    return store.header.id if store.folder.resolve() in run_folders() else shlex.quote(nearby(store.folder))


def nearby(path: Path) -> str:
    """Relative to the current folder, if it lies below it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def resume_command(header: RunHeader, reference: str) -> str:
    if header.origin:
        return f"ageval {header.origin.kind} {reference.removesuffix(header.id)}{header.origin.run_id}"
    return f"{'yama' if header.source.kind == 'plugin' else 'ageval run'} --resume {reference}"


def show_command(reference: str, task_id: str, number: int) -> str:
    return f"ageval show {reference} {shlex.quote(task_id)}" + (f" --attempt {number}" if number > 1 else "")


def rerun_command(header: RunHeader, task: PlannedTask) -> str:
    return shlex.join(["ageval", "run", nearby(Path(header.source.path)), "--task", task.id])

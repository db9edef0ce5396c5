"""The files that a scoring environment is given."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from ageval.attempt.collect import CONTAINER_ROOT
from ageval.attempt.script import SDK
from ageval.attempt.work import Work
from ageval.dataset.entries import below, without
from ageval.dataset.task import Task
from ageval.environments.protocol import Environment
from ageval.files import Entry, walk

SDK_FOLDER = "sdk/ageval_sdk"
DATASET_FOLDER = "dataset"
APART_FOLDER = "apart"
"""Where the evaluator puts copies of what it has run as another user."""


def task_folder_of(task: Task) -> str:
    return f"{DATASET_FOLDER}/{task.folder.relative_to(task.dataset_root).as_posix()}"


def evaluator_files(task: Task) -> Iterator[Entry]:
    """What an evaluator in a container needs beside the outputs."""
    yield from _sdk()
    folder = task_folder_of(task)
    dataset = [
        *(entry.under(DATASET_FOLDER) for entry in (*task.shared, *task.root_modules)),
        *(entry.under(folder) for entry in without(task.entries, ["solution"])),
    ]
    yield from _private(DATASET_FOLDER, dataset)


async def hand_over(work: Work, environment: Environment, more: Iterable[Entry] = ()) -> None:
    """Put the agent's outputs and the reference answers in place, with `more`, whose names start at the root."""
    layout, task = environment.layout, work.plan.task
    answers = (entry.under("evaluation") for entry in below(task.entries, "evaluation"))
    entries = [
        Entry(APART_FOLDER, "folder"),
        *more,
        *_private("evaluation", answers),
        *walk(work.outputs / "artifacts", "artifacts"),
    ]
    workspace = {entry.name: entry for folder in _workspace_layers(work) for entry in walk(folder)}.values()
    if layout.workspace == f"{layout.root}/workspace":
        entries += (entry.under("workspace") for entry in workspace)
    else:
        await environment.put(workspace, layout.workspace)
    await environment.put(entries, layout.root)
    for row in task.spec.evaluation.collect:
        if row.path:
            await _restore(work.outputs / "collected" / row.path.strip("/"), PurePosixPath(row.path), environment)


def _workspace_layers(work: Work) -> Iterator[Path]:
    yield work.outputs / "workspace"
    for row in work.plan.task.spec.evaluation.inputs:
        if row.artifact and row.target == "workspace":
            yield work.outputs / "artifacts" / row.artifact


async def _restore(copy: Path, path: PurePosixPath, environment: Environment) -> None:
    if environment.isolation.environment != "docker":
        if not path.is_relative_to(CONTAINER_ROOT):
            return  # It is the host's own file, and is where it was.
        path = environment.layout.root / path.relative_to(CONTAINER_ROOT)
    if copy.is_file():
        await environment.put([Entry(path.name, "file", copy, bool(copy.stat().st_mode & 0o100))], str(path.parent))
    else:
        await environment.put([Entry(path.name, "folder"), *walk(copy, path.name)], str(path.parent))


def _private(folder: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Read-only, in a folder that only the evaluator's user can enter."""
    yield Entry(folder, "folder", mode=0o700)
    for entry in entries:
        yield dataclasses.replace(entry, mode=0o555 if entry.executable else 0o444) if entry.kind == "file" else entry


@functools.cache
def _sdk() -> tuple[Entry, ...]:
    return tuple(Entry(f"{SDK_FOLDER}/{path.name}", "file", path.read_bytes()) for path in sorted(SDK.glob("*.py")))

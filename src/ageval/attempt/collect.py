"""Stops the agent, and takes from its environment what scoring may see."""

from __future__ import annotations

import asyncio
import fnmatch
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ageval.attempt.changes import changes_between
from ageval.attempt.work import Work
from ageval.dataset.task_file import Artifact, Collect
from ageval.environments import commands
from ageval.environments.archive import stays_inside
from ageval.environments.protocol import Command, Container, Environment
from ageval.errors import AttemptError
from ageval.files import Entry, copy_entries, walk
from ageval.records.models import RefusedOutput
from ageval.records.store import outputs_digest

CONTAINER_ROOT = "/attempt"
_MOST_REFUSALS_KEPT = 100


async def collect(work: Work, environment: Environment, before: Sequence[Entry]) -> None:
    rows = sorted(work.plan.task.spec.evaluation.collect, key=lambda row: row.service != "main")
    # These commands are how a task declares that it scores something alive, so they run before the stop.
    for row in rows:
        await _run_command(work, service_of(environment, row.service), row)
    await environment.stop_processes()

    snapshot = _Snapshot(work, environment)
    await snapshot.take()
    for artifact in work.plan.task.spec.artifacts.publishable:
        await snapshot.harvest(artifact)
    for index, row in enumerate(rows):
        await _copy_path(work, service_of(environment, row.service), row, work.scratch / f"collected-{index}")
    await asyncio.to_thread(snapshot.seal, before)


def service_of(environment: Environment, name: str) -> Environment:
    return environment.service(name) if name != "main" and isinstance(environment, Container) else environment


def artifacts_in(outputs: Path) -> dict[str, str]:
    """The name of each file or folder in `artifacts/`, by the name under which an evaluator finds it."""
    paths = sorted((outputs / "artifacts").iterdir())
    return {path.name if path.is_dir() else path.stem: path.name for path in paths}


class _Snapshot:
    def __init__(self, work: Work, environment: Environment) -> None:
        self._work = work
        self._environment = environment
        self._folder = work.scratch / "after"
        self._unusable: RefusedOutput | None = None
        self._crossed: list[str] = []

    async def take(self) -> None:
        work = self._work
        work.refused = await self._environment.get(self._environment.layout.workspace, self._folder)
        self._unusable = next((each for each in work.refused if not each.path), None)
        if self._folder.is_file():
            self._folder.unlink()
        self._folder.mkdir(exist_ok=True)
        if self._unusable and work.plan.workspace_crosses and work.plan.task.evaluator:
            work.failure = work.failure or f"the workspace {self._unusable.reason}"

    async def harvest(self, artifact: Artifact) -> None:
        work = self._work
        if artifact.id in artifacts_in(work.outputs):
            return
        for folder, path in self._places(artifact):
            found, refused = await self._fetch(folder, path)
            if refused:
                work.failure = work.failure or f"the artifact {artifact.id!r} ({path}) {refused}"
                return
            if artifact.kind == "tree" and found.is_dir():
                copy_entries(
                    [Entry(artifact.id, "folder"), *tree_of(found, artifact.id, artifact.exclude)], self._target
                )
            elif artifact.kind == "file" and found.is_file():
                name = artifact.id + (PurePosixPath(artifact.path).suffix or ".json")
                copy_entries([Entry(name, "file", found, bool(found.stat().st_mode & 0o100))], self._target)
            else:
                continue
            self._crossed.append(path)
            return

    def seal(self, before: Sequence[Entry]) -> None:
        work = self._work
        crosses = work.plan.workspace_crosses
        if not self._unusable:
            crossed = ["."] if crosses else self._crossed
            work.changes, work.changes_left_out = changes_between(before, walk(self._folder), crossed)
        if crosses:
            self._folder.rename(work.outputs / "workspace")
        assert work.isolation is not None
        work.isolation = work.isolation.model_copy(update={"workspace_crossed": crosses})
        del work.refused[_MOST_REFUSALS_KEPT:]
        work.outputs_digest = outputs_digest(work.outputs)

    @property
    def _target(self) -> Path:
        return self._work.outputs / "artifacts"

    def _places(self, artifact: Artifact) -> list[tuple[str, str]]:
        layout, name = self._environment.layout, posixpath.basename(artifact.path)
        if artifact.kind == "tree":
            return [(layout.workspace, posixpath.normpath(f"{artifact.path}/".removeprefix("workspace/")))]
        # Datasets written for ageval-cli rely on the bare name coming first.
        paths = (artifact.path, name) if self._work.plan.task.case else (name, artifact.path)
        places = [(layout.workspace, path) for path in dict.fromkeys(paths)]
        return places if name == artifact.path else [*places, (layout.artifacts, name)]

    async def _fetch(self, folder: str, path: str) -> tuple[Path, str | None]:
        """Where the copy of `path` is, if there is one, and why it cannot be used, if it cannot."""
        if self._unusable or folder != self._environment.layout.workspace:
            found = (
                self._work.scratch / "fetched" / str(len(self._crossed)) / posixpath.basename(folder) / path / "copy"
            )
            refused = await self._environment.get(f"{folder}/{path}", found)
            return found, next((each.reason for each in refused if not each.path), None)
        found = self._folder / path
        reasons = (each.reason for each in self._work.refused if PurePosixPath(path).is_relative_to(each.path))
        linked = any(part.is_symlink() for part in (found, *found.parents) if part.is_relative_to(self._folder))
        return found, next(reasons, "is reached through a link" if linked else None)


def tree_of(folder: Path, prefix: str, exclude: Sequence[str]) -> Iterator[Entry]:
    def is_excluded(name: str) -> bool:
        return any(fnmatch.fnmatchcase(text, glob) for glob in exclude for text in (name, posixpath.basename(name)))

    # A link that stayed inside the workspace may still leave this part of it.
    kept = (
        each for each in walk(folder, skip=is_excluded) if each.kind != "link" or stays_inside(each.name, each.target)
    )
    return (entry.under(prefix) for entry in kept)


async def _run_command(work: Work, environment: Environment, row: Collect) -> None:
    if not row.command:
        return
    ran = await commands.run(environment, Command(["sh", "-c", row.command]), timeout=row.timeout_sec)
    work.log("collect", ran.output)
    if ran.exit_code:
        ending = f"took more than {row.timeout_sec:g} s" if ran.timed_out else f"ended with exit code {ran.exit_code}"
        raise AttemptError("environment_collect_failed", f"`{row.command}` {ending}\n{ran.output[-1000:]}".strip())


async def _copy_path(work: Work, environment: Environment, row: Collect, copy: Path) -> None:
    if not row.path:
        return
    path = PurePosixPath(row.path)
    if environment.isolation.environment != "docker" and path.is_relative_to(CONTAINER_ROOT):
        path = environment.layout.root / path.relative_to(CONTAINER_ROOT)
    refused = await environment.get(str(path), copy)
    name = f"collected/{row.path.strip('/')}"
    if copy.is_dir():
        copy_entries([Entry(name, "folder"), *tree_of(copy, name, row.exclude)], work.outputs)
    elif copy.is_file():
        copy_entries([Entry(name, "file", copy, bool(copy.stat().st_mode & 0o100))], work.outputs)
    else:
        work.failure = work.failure or f"{row.path} {refused[0].reason if refused else 'is missing'}"

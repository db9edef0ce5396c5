"""The loader of ageval's own datasets: `ageval.yaml`, `shared/` and `tasks/*`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ageval.documents.document import Document, Keys
from ageval.documents.spec import Spec
from ageval.errors import InputError, Location, Problem, Problems, suggest
from ageval.files import Entry
from ageval.formats import layout
from ageval.formats.fields import check_format, inside
from ageval.formats.layout import LOCK, MANIFEST, unknown_path_problems
from ageval.formats.manifest import Asset, read_manifest
from ageval.formats.task_file import Reserved, TaskFile, broken_references
from ageval.request import RunRequest
from ageval.sources import digests
from ageval.sources.contents import Contents
from ageval.sources.digests import Listing
from ageval.sources.folders import TaskFolders, file_warnings
from ageval.sources.native_task import COMPOSE, DOCKERFILE, RESPONSES, SCORING_DOCKERFILE, SETUP, Task
from ageval.sources.overrides import Overrides
from ageval.sources.source import TaskDefinition, portable_paths

_PREPARED = ".ageval/prepared"


class Dataset(TaskFolders):
    def __init__(self, path: Path, origin: str | None = None) -> None:
        super().__init__(path, origin)
        self.manifest, self.document = read_manifest(self.root)
        self.name, self.version = self.manifest.dataset_id, self.manifest.version
        self.concurrency = self.manifest.defaults.max_concurrent_tasks or self.concurrency
        self.tasks_root = self.root / self.manifest.tasks.root
        self.contents = Contents(self.root, self.tasks_root)

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return (path / MANIFEST).exists()

    def prepared(self, request: RunRequest) -> Self:
        if not (self.manifest.assets or self.manifest.prepare):
            return self
        from ageval.sources.prepare import prepare_dataset

        done = prepare_dataset(self, tasks=request.tasks, allowed=request.allow_prepare, asset_dir=request.asset_dir)
        return type(self)(self.root, self.origin) if done.was_due else self

    @functools.cached_property
    def task_ids(self) -> list[str]:
        children = layout.task_entries(self.tasks_root)
        problems = Problems()
        for child in children:
            if not child.is_dir():
                fix = "move it elsewhere, or start its name with a dot"
                at = Location(Path(child.path))
                problems.add(Problem("only task folders belong here", fix, at, "invalid_package"))
        if not children:
            fix = "add one with `ageval init`" if not self.manifest.prepare else "run `ageval prepare` to generate them"
            problems.add(Problem("the dataset has no tasks", fix, Location(self.tasks_root), "invalid_package"))
        names = [child.name for child in children]
        problems.add(*layout.clash_problems(self.tasks_root, names))
        problems.raise_if_any()
        return names

    @functools.cached_property
    def shared(self) -> tuple[Entry, ...]:
        if problems := list(layout.shared_problems(self.root)):
            raise InputError(*problems)
        return self.contents.at("shared")

    @functools.cached_property
    def root_modules(self) -> tuple[Entry, ...]:
        return self.contents.root_modules()

    @functools.cached_property
    def common_listing(self) -> Listing:
        script = self.contents.at(self.manifest.prepare) if self.manifest.prepare else ()
        pins = {asset.path: f"file:{asset.sha256}" for asset in self.manifest.assets if not self.task_of(asset)}
        unpinned = [entry for entry in (*self.shared, *self.root_modules, *script) if entry.name != "shared"]
        return pins | digests.listing_of(unpinned, self.sha256)

    def task_of(self, asset: Asset) -> str | None:
        """Return the task in whose folder the asset lies."""
        within = asset.path.removeprefix(f"{self.manifest.tasks.root}/")
        return within.partition("/")[0] if within != asset.path and "/" in within else None

    @property
    def common_files(self) -> Sequence[Entry]:
        _ = self.common_listing  # It checks them.
        return (*self.shared, *self.root_modules)

    def pinned_files(self, task_id: str) -> Listing:
        return self._pins.get(task_id, {})

    @functools.cached_property
    def _pins(self) -> dict[str | None, Listing]:
        pins: dict[str | None, Listing] = {}
        for asset in self.manifest.assets:
            name = asset.path.removeprefix(f"{self.manifest.tasks.root}/").partition("/")[2]
            pins.setdefault(self.task_of(asset), {})[name] = f"file:{asset.sha256}"
        return pins

    def ids_matching(self, pattern: str) -> list[str]:
        """Find a task by its exact name without listing the others."""
        is_task = layout.is_task_name(pattern) and os.path.isdir(self.tasks_root / pattern)  # noqa: PTH112 - Never raises.
        return [pattern] if is_task else super().ids_matching(pattern)

    def check_is_task(self, task_id: str) -> None:
        problems = Problems()
        problems.add(*layout.shadowing_problems(self.tasks_root / task_id))
        with problems.gathering():
            _read_task_document(self.tasks_root / task_id)
        problems.raise_if_any()

    def package_digest(self) -> str:
        folders = (f"{self.manifest.tasks.root}/{task_id}" for task_id in self.task_ids)
        return digests.package_digest(self.root, folders, self.sha256)

    def files_for_workers(self, tasks: Sequence[TaskDefinition]) -> tuple[Path, Iterable[str]]:
        """Add to what the tasks are hashed over whatever else in the root their code may read."""
        manifest, chosen = self.manifest, {None, *(task.id for task in tasks)}
        paths = [asset.path for asset in manifest.assets if self.task_of(asset) in chosen]
        paths += [f"{manifest.tasks.root}/{task.id}" for task in tasks]
        paths += [entry.name for entry in self.root_modules if entry.kind != "folder"]
        # The marker keeps the prepare script from running again.
        paths += filter(None, ("shared", manifest.prepare, _PREPARED))
        return self.root, [*paths, *portable_paths(self.root, LOCK, manifest.tasks.root)]

    def load_task(self, task_id: str, overrides: Overrides) -> Task:
        folder, problems = self.tasks_root / task_id, Problems()
        entries: tuple[Entry, ...] = ()
        with problems.gathering():
            entries = self.contents.of_task(folder)
        with problems.gathering():
            document = _read_task_document(folder)
            spec = document.parse(TaskFile)
            parameters, applied = overrides.apply(spec.parameters)
            reserved = _read_reserved(document, parameters)
        if problems:
            children = ((entry.name, entry.kind == "folder") for entry in entries if "/" not in entry.name)
            problems.add(*layout.unknown_path_problems(folder, children, "evaluator.py"))
            problems.raise_if_any()
        common = self._common_fields
        task = Task(
            id=task_id,
            digest=self.digest_of_files(entries) if common else "",
            folder=folder,
            root=self.root,
            description=spec.description.strip() if isinstance(spec.description, str) else "",
            parameters=parameters,
            overrides=applied,
            limits=spec.limits,
            entries=entries,
            spec=spec,
            document=document,
            reserved=reserved,
            **common,
        )
        problems.add(*_task_problems(task))
        if task.has("case.yaml"):
            from ageval.case.load import load_task_case

            with problems.gathering():
                case = load_task_case(folder, self.root, parameters, has_evaluator=bool(task.evaluator))
                task = replace(task, case=case)
        problems.raise_if_any()
        return replace(task, warnings=tuple(_task_warnings(task)))

    @functools.cached_property
    def _common_fields(self) -> dict[str, Any]:
        """Return what every task gets from the root, or nothing if that has mistakes, which are reported once."""
        try:
            _ = self.common_files
        except InputError:
            return {}
        return {"shared": self.shared, "root_modules": self.root_modules}


def _read_task_document(folder: Path) -> Document:
    """Read the task's file, and check that it is one and belongs in this folder."""
    path = folder / "task.yaml"
    if not path.is_file():
        fix = "add it, or start the folder's name with a dot to have it skipped"
        raise InputError.of("the task has no task.yaml", fix=fix, at=Location(folder), code="invalid_package")
    document = Document.read(path, code="invalid_schema")
    check_format(document, "ageval.task/1")
    named = document.data.get("task_id")
    if isinstance(named, int | float):
        named = document.as_typed("task_id")
    if isinstance(named, str) and named != folder.name:
        cause = f"`task_id` is {named!r}, but the folder is named {folder.name!r}"
        raise InputError(document.problem(("task_id",), cause, fix="make the two equal", code="unknown_task"))
    return document


def _read_reserved(document: Document, parameters: Mapping[str, Any]) -> Reserved:
    return dataclasses.replace(document, data={"parameters": parameters}).parse(Reserved, ("parameters",))


def _task_problems(task: Task) -> Iterator[Problem]:
    """Find mistakes in how the task's file and its folder fit together."""
    children = ((entry.name, entry.kind == "folder") for entry in task.entries if "/" not in entry.name)
    yield from unknown_path_problems(task.folder, children, task.spec.evaluation.script)
    yield from broken_references(task.spec, task.document)
    yield from _missing_files(task)
    yield from _misplaced_recipes(task)
    if (active := task.reserved.active_profile) is not None and active not in task.roles:
        fix = suggest(active, task.roles) if task.roles else "declare the role under `agent_profiles`"
        cause = f"`active_profile` is {active!r}, which is not one of the task's roles"
        yield task.document.problem(("parameters", "active_profile"), cause, fix=fix, code="unknown_profile")
    for index, row in enumerate(task.spec.evaluation.collect):
        if row.service != "main" and not task.has(COMPOSE):
            keys = ("evaluation", "collect", index, "service")
            yield task.document.problem(keys, f"there is no service {row.service!r}", fix=f"declare it in {COMPOSE}")


def _missing_files(task: Task) -> Iterator[Problem]:
    def missing(cause: str, fix: str, *keys: str) -> Problem:
        return Problem(cause, fix, task.document.at(*keys) if keys else Location(task.folder), "missing_reference")

    evaluation, has_case = task.spec.evaluation, task.has("case.yaml")
    if not (has_case or task.has("run.py")):
        yield missing("the task has neither case.yaml nor run.py", "add one of them, to drive the agent")
    if not task.evaluator and "entrypoint" in evaluation.model_fields_set:
        yield missing(f"the task has no {evaluation.script}", "add it", "evaluation", "entrypoint")
    elif not (task.evaluator or has_case):
        yield missing("the task has no evaluator.py", "add it, with a function `evaluate(inputs)`")
    if task.reserved.harbor_oracle and not task.has("solution/solve.sh"):
        yield missing("the task has no solution/solve.sh to run", "add it", "parameters", "harbor_oracle")
    for name, recipe in evaluation.environments.items():
        if recipe.dockerfile and not task.has(recipe.dockerfile):
            keys = ("evaluation", "environments", name, "dockerfile")
            yield missing(f"the task has no {recipe.dockerfile}", "give its path from the task's folder", *keys)


def _misplaced_recipes(task: Task) -> Iterator[Problem]:
    for name in ("evaluation/Dockerfile", "evaluation/evaluate.Dockerfile"):
        if task.has(name):
            cause = "evaluation/ holds reference answers, and a Dockerfile there is never built"
            fix = "move it to environment/evaluate.Dockerfile, or if it is an answer, rename it"
            yield Problem(cause, fix, Location(task.folder / name), "invalid_package")


def _task_warnings(task: Task) -> Iterator[Problem]:
    """Warn of what is allowed in a task, but is probably not what its author meant."""
    spec, document = task.spec, task.document
    places: list[tuple[Keys, Spec]] = [(("artifacts",), spec.artifacts)]
    places += [(("agent_profiles", index), role) for index, role in enumerate(spec.agent_profiles)]
    for keys, part in places:
        for key in part.model_extra or ():
            yield Problem(f"the key {key!r} has no effect", "remove it, or make it a comment", document.at(*keys, key))
    yield from task.case.warnings if task.case else ()
    optional = (COMPOSE, DOCKERFILE, SCORING_DOCKERFILE, SETUP, "prompts/system.md", RESPONSES, "solution/solve.sh")
    yield from file_warnings(task, optional)
    for index, row in enumerate(spec.evaluation.inputs):
        if row.package_path and (name := inside(row.package_path)) != "." and not task.has(name):
            at = document.at("evaluation", "inputs", index, "package_path")
            yield Problem(f"the task has no {row.package_path!r}", "correct the path, or remove the row", at)

"""One task, checked and hashed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ageval.dataset.fields import check_format
from ageval.dataset.layout import unknown_path_problems
from ageval.dataset.task_file import CAPABILITIES_EVERYWHERE, Reserved, TaskFile, broken_references
from ageval.documents import Document
from ageval.environments.protocol import Resources
from ageval.errors import InputError, Location, Problem, suggest
from ageval.files import Entry

if TYPE_CHECKING:
    from ageval.case.case import Case

DEFAULT_ROLE = "solver"
COMPOSE = "environment/compose.yaml"
_DOCKERFILES = ("environment/Dockerfile", "environment/evaluate.Dockerfile")


@dataclass(frozen=True)
class Task:
    id: str
    folder: Path
    dataset_root: Path
    spec: TaskFile
    document: Document
    parameters: Mapping[str, Any]
    """With the overrides applied."""
    overrides: dict[str, Any]
    reserved: Reserved
    """The parameters that ageval itself acts on."""
    digest: str
    entries: tuple[Entry, ...]
    """The folder's contents, with names that start at it."""
    shared: tuple[Entry, ...]
    root_modules: tuple[Entry, ...]
    case: Case | None

    found_by_name: ClassVar[tuple[str, ...]] = (
        *(COMPOSE, *_DOCKERFILES, "environment/setup.sh"),
        *("prompts/system.md", "solution/responses.yaml", "solution/solve.sh"),
    )
    """Optional files, without which the task would run all the same."""

    @property
    def roles(self) -> tuple[str, ...]:
        declared = tuple(role.id for role in self.spec.agent_profiles)
        return declared or ((DEFAULT_ROLE,) if self.has("case.yaml") else ())

    @property
    def resources(self) -> Resources:
        asked = self.reserved
        return Resources(cpus=asked.cpus or None, memory_mb=asked.memory_mb or None, gpus=asked.gpus)

    @property
    def evaluator(self) -> str | None:
        """The evaluator's file, from the task's folder. A task that has a case may do without."""
        return self.spec.evaluation.script if self.has(self.spec.evaluation.script) else None

    def has(self, relative_path: str) -> bool:
        return relative_path in self._names

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(entry.name for entry in self.entries)

    def docker_needs(self) -> Iterator[tuple[str, Location]]:
        """What the task asks for that only Docker offers."""
        for index, name in enumerate(self.spec.requires.environment):
            if name not in CAPABILITIES_EVERYWHERE:
                yield f"the capability {name!r}", self.document.at("requires", "environment", index)
        if self.has(COMPOSE):
            yield "compose.yaml", Location(self.folder / COMPOSE)
        if self.spec.evaluation.environments:
            yield "a named scoring environment", self.document.at("evaluation", "environments")

    def docker_settings(self) -> Iterator[str]:
        """What only Docker acts on, though the task may well run without."""
        yield from filter(self.has, _DOCKERFILES)
        yield from (name for name in ("cpus", "memory_mb", "gpus", "verifier_gpus") if getattr(self.reserved, name))
        if self.spec.evaluation.docker_image:
            yield "evaluation.docker_image"


def read_task_document(folder: Path) -> Document:
    """The task's file, once it is known to be one and to belong in this folder."""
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


def read_reserved(document: Document, parameters: Mapping[str, Any]) -> Reserved:
    return dataclasses.replace(document, data={"parameters": parameters}).parse(Reserved, ("parameters",))


def task_problems(task: Task) -> Iterator[Problem]:
    """Mistakes in how the task's file and its folder fit together."""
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

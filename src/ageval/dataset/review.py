"""The full check behind `ageval lock` and `ageval pack`: all that can be known without running anything."""

from __future__ import annotations

import hashlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageval.dataset.dataset import Dataset
from ageval.dataset.job import Job, load_profiles, resolve_job
from ageval.dataset.lock import Lock, make_lock
from ageval.dataset.overrides import Overrides
from ageval.dataset.task import COMPOSE, Task
from ageval.environments.compose_file import read_compose
from ageval.errors import Location, Problem, Problems
from ageval.files import Entry

# Python elsewhere, as in data/, may be broken on purpose.
_TASK_CODE = re.compile(r"(lib/.*|[^/.][^/]*)\.py")
_COMMON_CODE = re.compile(r"(shared/lib/.*|(shared/)?[^/]*)\.py")
_RECIPES = {
    "environment_dockerfile": "environment/Dockerfile",
    "evaluation_dockerfile": "environment/evaluate.Dockerfile",
    "environment_compose": COMPOSE,
    "environment_setup": "environment/setup.sh",
    "case": "case.yaml",
}


@dataclass(frozen=True)
class Review:
    dataset: Dataset
    tasks: list[Task]
    job: Job | None
    """None for a dataset that leaves its agents to the command line."""
    lock: Lock

    def summary(self, *, of_task: bool) -> dict[str, Any]:
        """What `lock --json` prints. `of_task` adds the facts about the one task that was asked for."""
        summary = self.lock.model_dump(include={"format", "dataset_id", "dataset_version", "package_digest"}) | {
            "digest": f"sha256:{hashlib.sha256(self.lock.to_bytes()).hexdigest()}",
            "environment": self.job.environment if self.job else self.lock.environment,
            "job_overlay": self.job.overlay if self.job else {},
            "task_digests": {task.id: task.digest for task in self.tasks},
        }
        return summary | self._facts(self.tasks[0]) if of_task and len(self.tasks) == 1 else summary

    def _facts(self, task: Task) -> dict[str, Any]:
        references: dict[str, Any] = {key: name for key, name in _RECIPES.items() if task.has(name)}
        if task.has("run.py"):
            references["run_entrypoint"] = "run:run"
        if task.evaluator:
            references["evaluation_entrypoint"] = task.spec.evaluation.entrypoint
        references["artifacts"] = [artifact.model_dump() for artifact in task.spec.artifacts.publishable]
        facts = {"task_id": task.id, "task_digest": task.digest, "resolved_references": references}
        if provenance := task.spec.provenance or self.dataset.manifest.provenance:
            facts["provenance"] = provenance.model_dump(exclude_none=True)
        return facts | {"parameters": task.parameters}


def review_dataset(
    dataset: Dataset,
    patterns: Sequence[str] = (),
    *,
    overrides: Overrides | None = None,
    profiles: Path | None = None,
    profile: str | None = None,
) -> Review:
    """Raises `InputError` with every mistake. Tasks that `patterns` leave out need only be tasks."""
    overrides = overrides or Overrides()
    problems = Problems()
    ids = dataset.select(patterns)
    tasks = dataset.load_sound_tasks(ids, overrides, problems)
    with problems.gathering():
        check_are_tasks(dataset, sorted(set(dataset.task_ids).difference(ids)))

    job = None
    with problems.gathering():
        if load_profiles(dataset, profiles)[1] or profile or overrides.profiles:
            job = resolve_job(dataset, tasks, profiles=profiles, overrides=overrides, profile=profile)
    compiler = _Compiler(dataset)
    with problems.gathering():
        problems.add(*compiler.problems((*dataset.shared, *dataset.root_modules), _COMMON_CODE, {}))
    for task in tasks:
        entry_points = {"run.py": "run", task.spec.evaluation.script: task.spec.evaluation.entrypoint.split(":")[1]}
        problems.add(*compiler.problems(task.entries, _TASK_CODE, entry_points))
        if task.has(COMPOSE):
            with problems.gathering():
                read_compose(task.folder / COMPOSE, task.entries, "environment")
        with problems.gathering():
            _load_response_scripts(task, job)
    problems.raise_if_any()
    return Review(dataset, tasks, job, make_lock(dataset, tasks))


def check_are_tasks(dataset: Dataset, ids: Sequence[str]) -> None:
    problems = Problems()
    for task_id in ids:
        with problems.gathering():
            dataset.check_is_task(task_id)
    problems.raise_if_any()


def _load_response_scripts(task: Task, job: Job | None) -> None:
    bindings = [job.bindings[role] for role in task.roles] if job else []
    paths = [binding.script_for(task.folder, task.dataset_root) for binding in bindings]
    if task.has("solution/responses.yaml"):
        paths.append(task.folder / "solution/responses.yaml")
    for path in dict.fromkeys(filter(None, paths)):
        from ageval.models.scripted import load_script

        load_script(path, task.parameters)


class _Compiler:
    """Generated tasks share most of their code, so each sound text is compiled once."""

    def __init__(self, dataset: Dataset) -> None:
        self._sha256 = dataset.sha256
        self._sound: set[tuple[str, str | None]] = set()

    def problems(
        self, entries: Sequence[Entry], names: re.Pattern[str], functions: dict[str, str]
    ) -> Iterator[Problem]:
        for entry in entries:
            if entry.kind == "file" and isinstance(entry.source, Path) and names.fullmatch(entry.name):
                key = (self._sha256(entry.source), functions.get(entry.name))
                if key not in self._sound and (problem := _compile(entry.source, key[1])):
                    yield problem
                else:
                    self._sound.add(key)


def _compile(path: Path, function: str | None) -> Problem | None:
    source = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError) as error:
        cause = f"this is not valid Python {sys.version_info[0]}.{sys.version_info[1]}: {getattr(error, 'msg', error)}"
        fix = "save it as UTF-8" if b"\0" in source or "decode" in cause else "correct the line"
        return Problem(cause, fix, Location(path, getattr(error, "lineno", None) or None), "invalid_package")
    if function and function not in code.co_names and b"import *" not in source:
        return Problem(f"the file has no `{function}`", f"define `{function}`", Location(path), "missing_reference")
    return None
